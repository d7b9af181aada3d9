# The demo, with a master and any number of workers. See docs/docker.md.
name: fedloom

x-image: &image
  image: ${FEDLOOM_IMAGE:-fedloom}
  pull_policy: never

x-member: &member
  <<: *image
  environment:
    FEDLOOM_TOKEN: ${FEDLOOM_TOKEN:-}
    FEDLOOM_TOKEN_FILE: /app/notes/token
    FEDLOOM_EXIT_FILE: /app/notes/exit
  depends_on:
    prepare: {condition: service_completed_successfully}
  init: true
  # A master that starts again resumes, and a worker joins again.
  restart: on-failure:3
  # Loader processes pass their batches through /dev/shm.
  shm_size: 1gb

services:
  # Makes the token once. It also removes the last master's exit code, before a worker could read that.
  prepare:
    <<: *image
    extends: {file: image.yaml, service: image}
    entrypoint:
      - sh
      - -ec
      - |
        rm -f notes/exit
        umask 077
        [ -s notes/token ] || python3 -c 'import secrets; print(secrets.token_hex(32))' > notes/token
    volumes:
      - notes:/app/notes
    network_mode: none

  master:
    <<: *member
    command: master examples/digits.yaml --listen 0.0.0.0:50051 --metrics 0.0.0.0:9090 out=runs/digits ${OVERRIDES:-}
    volumes:
      - notes:/app/notes
      - runs:/app/runs
      - secrets:/app/state
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          from http.client import HTTPConnection
          master = HTTPConnection("127.0.0.1:9090")
          master.request("GET", "/healthz")
          exit(master.getresponse().status != 200)
      interval: 5s
      timeout: 15s
      start_period: 2m
    # Time to write a checkpoint.
    stop_grace_period: 1m

  worker:
    <<: *member
    command: worker examples/digits.yaml --master master:50051 out=runs/digits ${OVERRIDES:-}
    # Replicas share what a site keeps to itself: its clients' state, and its secrets of example-level privacy.
    volumes:
      - notes:/app/notes:ro
      - site:/app/runs
      - site-secrets:/app/state
    deploy:
      replicas: 2

volumes:
  notes:
  runs:
  secrets:
  site:
  site-secrets:
