# A trial federation: a coordinator, and three sites that share no network and no volume. See docs/docker.md.
name: fedloom-federation

x-image: &image
  image: ${FEDLOOM_IMAGE:-fedloom}
  pull_policy: never

x-party: &party
  <<: *image
  depends_on:
    enrol: {condition: service_completed_successfully}
  init: true
  restart: on-failure:3

x-site: &site
  <<: *party
  command: site serve runs/site

services:
  # It alone sees every party's folder. It stands for the people who would send each other requests and invitations.
  enrol:
    <<: *image
    extends: {file: image.yaml, service: image}
    entrypoint: [sh, trial/enrol, north, south, west]
    user: root
    volumes:
      - coordinator:/app/runs
      - north:/sites/north
      - south:/sites/south
      - west:/sites/west
    network_mode: none

  coordinator:
    <<: *party
    command: master trial/tumours.yaml --federation runs/federation out=runs/tumours ${OVERRIDES:-}
    volumes: ["coordinator:/app/runs", "secrets:/app/state"]
    networks: [north, south, west]
    stop_grace_period: 1m

  north:
    <<: *site
    volumes: ["north:/app/runs"]
    networks: [north]

  south:
    <<: *site
    volumes: ["south:/app/runs"]
    networks: [south]

  west:
    <<: *site
    volumes: ["west:/app/runs"]
    networks: [west]

networks:
  north: {internal: true}
  south: {internal: true}
  west: {internal: true}

volumes:
  coordinator:
  secrets:
  north:
  south:
  west:
