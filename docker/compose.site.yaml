# A site of a federation. See docs/federation.md.
#
# Set SITE to the site's folder, which user 10001 must own, and DATA to the folder that site.yaml knows as /data. Then:
#   docker compose -f compose.site.yaml run --rm site site init /site --name va
#   docker compose -f compose.site.yaml run --rm site site join /site /site/va.invite
#   docker compose -f compose.site.yaml up --detach
name: fedloom-site

services:
  site:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [site, serve, /site]
    environment:
      HOME: /site
    volumes:
      - ${SITE:?name the folder of the site}:/site
      - ${DATA:?name the folder of the data}:/data:ro
    init: true
    restart: unless-stopped
    read_only: true
    # Compiled kernels are loaded from there.
    tmpfs: ["/tmp:exec"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Loader processes pass their batches through /dev/shm.
    shm_size: 1gb
