# How the compose files here build their image. One service in each extends this, and the others share its image.
services:
  image:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${FEDLOOM_BASE:-python:3.12-slim}
        EXTRAS: ${FEDLOOM_EXTRAS:-dp,examples,excel}
        TORCH_INDEX: ${FEDLOOM_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
