task:
  name: csv
  metrics: null
  class_weights: null
  features:
  - age
  - chol
  classes:
  - 0
  - 1
  categories: null
  missing: null
  columns: null
  decimal: null
  partition: null
  validation: 0.0
  test: null
  hidden: null
  standardize: true
  target_scale: 1.0
  encoding: null
  data: site:heart
  target: ill
rounds: 2
seed: 0
init: null
fork: null
clients_per_round: 1.0
algorithm:
  name: scaffold
client:
  optimizer:
    name: sgd
    lr: 0.1
  schedule:
    name: constant
    warmup: 0
    gamma: null
    every: null
    rounds: null
    floor: 0.0
  epochs: 1
  steps: null
  batch_size: 16
  accumulate: 1
  clip: null
  state: reset
  local: []
  state_at: site
  switch: null
  autocast: null
  tf32: false
  deterministic: true
  compile: false
  cuda_graphs: false
  lockstep: false
server:
  optimizer:
    name: sgd
    lr: 1.0
  schedule:
    name: constant
    warmup: 0
    gamma: null
    every: null
    rounds: null
    floor: 0.0
  weighting: null
  aggregate:
    name: mean
    fraction: null
    bad_clients: null
    keep: null
  clip: null
privacy: null
compression: null
asynchronous: null
simulate: null
eval:
  every: 10
  batch_size: 256
  where: workers
  clients: null
  per_client: false
  finetune: null
  generate: null
stop:
  metric: null
  mode: null
  target: null
  patience: null
  chance: null
  diverged: true
  last: 5
  keep_best: true
round:
  timeout: null
  min_clients: null
  on_error: stop
checkpoint:
  every: null
  keep: 1
log:
  every: null
  trackers: []
cluster:
  workers: 1
  threads: 1
  device: cpu
  transport: grpc
  group_size: null
  loader_workers: 0
  parallel: null
  ranks: null
  site_dir: null
  heartbeat_timeout: 30.0
  reconnect_timeout: 600.0
  tls: null
  proxy: null
out: /tmp/stored_federation/february
