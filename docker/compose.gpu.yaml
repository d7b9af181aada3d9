# Lay this over compose.yaml to train on NVIDIA GPUs. The master needs none.
x-image: &image
  image: ${FEDLOOM_IMAGE:-fedloom:cuda}

services:
  prepare:
    <<: *image
    build:
      args:
        TORCH_INDEX: ${FEDLOOM_TORCH_INDEX:-https://download.pytorch.org/whl/cu130}

  master: *image

  worker:
    <<: *image
    # Replicas cannot tell each other apart, so each one starts a worker on every GPU.
    entrypoint: [torchrun, --standalone, --nproc-per-node, gpu, -m, fedloom, --]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
