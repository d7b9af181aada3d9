# Lay this over compose.yaml to run a job of your own. See docs/docker.md.
x-folder: &folder
  type: bind
  source: ${JOB_DIR:?name the folder of the job}
  target: /job
  read_only: true
  bind: {create_host_path: false}

services:
  master:
    command: >-
      master "/job/${JOB:-job.yaml}" --listen 0.0.0.0:50051 --metrics 0.0.0.0:9090
      "out=runs/${RUN:-job}" ${OVERRIDES:-}
    volumes: [*folder]

  worker:
    command: >-
      worker "/job/${JOB:-job.yaml}" --master master:50051
      "out=runs/${RUN:-job}" ${OVERRIDES:-}
    volumes: [*folder]
