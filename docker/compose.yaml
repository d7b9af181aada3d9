# The demo, with a master and any number of workers. See docs/docker.md.
name: fedloom

x-fedloom: &fedloom
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    FEDLOOM_TOKEN: ${FEDLOOM_TOKEN:?put a secret in docker/.env, as docs/docker.md shows}
  init: true
  # A master that starts again resumes, and a worker joins again.
  restart: on-failure:3
  # Loader processes pass their batches through /dev/shm.
  shm_size: 1gb

services:
  master:
    <<: *fedloom
    command: [master, examples/digits.yaml, --listen, "0.0.0.0:50051", out=runs/digits]
    volumes:
      - runs:/app/runs
    healthcheck:
      test: [CMD, fedloom, status, --master, "127.0.0.1:50051"]
      interval: 5s
      timeout: 15s
      start_period: 2m
    # Time to write a checkpoint.
    stop_grace_period: 1m

  worker:
    <<: *fedloom
    command: [worker, examples/digits.yaml, --master, "master:50051", cluster.reconnect_timeout=60]
    depends_on:
      master:
        condition: service_healthy
    deploy:
      replicas: 2

volumes:
  runs:
