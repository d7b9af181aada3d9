# The coordinator of a federation. FEDERATION is its folder, and PORT the one in its address. See docs/docker.md.
name: fedloom-coordinator

services:
  coordinator:
    extends: {file: image.yaml, service: image}
    image: ${FEDLOOM_IMAGE:-fedloom}
    pull_policy: never
    command: [federation, serve, /federation, --metrics, "0.0.0.0:9464"]
    environment:
      HOME: /tmp
      FEDLOOM_LOG_FORMAT: ${FEDLOOM_LOG_FORMAT:-json}
    ports: ["${PORT:-50051}:${PORT:-50051}"]
    volumes:
      - type: bind
        source: ${FEDERATION:?name the folder of the federation}
        target: /federation
        bind: {create_host_path: false}
      - secrets:/app/state
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9464/healthz')"]
    init: true
    restart: unless-stopped
    # Each master writes a checkpoint.
    stop_grace_period: 2m
    read_only: true
    tmpfs: ["/tmp:exec"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  secrets:
