# Lay this over compose.yaml to train on NVIDIA GPUs. The master needs none.
services:
  worker:
    build:
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cu130
    # Replicas cannot tell each other apart, so each one starts a worker on every GPU.
    entrypoint: [torchrun, --standalone, --nproc-per-node, gpu, -m, fedloom, --]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
