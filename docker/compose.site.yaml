# A site of a federation. SITE is the site's folder, and DATA the folder that site.yaml knows as /data. See docs/docker.md.
name: fedloom-site

services:
  site:
    extends: {file: image.yaml, service: image}
    image: ${FEDLOOM_IMAGE:-fedloom}
    pull_policy: never
    command: [site, serve, /site, --metrics, "0.0.0.0:9464"]
    environment:
      HOME: /site
      FEDLOOM_LOG_FORMAT: ${FEDLOOM_LOG_FORMAT:-}
    volumes:
      - type: bind
        source: ${SITE:?name the folder of the site}
        target: /site
        bind: {create_host_path: false}
      - type: bind
        source: ${DATA:?name the folder of the data}
        target: /data
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9464/healthz')"]
    init: true
    restart: unless-stopped
    read_only: true
    # Compiled kernels are loaded from there.
    tmpfs: ["/tmp:exec"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Loader processes pass their batches through /dev/shm.
    shm_size: 1gb
