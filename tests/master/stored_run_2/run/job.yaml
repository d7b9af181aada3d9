task:
  name: /tmp/stored_run_2/task.py:Stored
rounds: 3
seed: 0
init: null
clients_per_round: 2
algorithm:
  name: scaffold
client:
  optimizer:
    name: sgd
    lr: 0.05
    momentum: 0.9
  schedule:
    name: constant
    warmup: 0
    gamma: null
    every: null
    rounds: null
    floor: 0.0
  epochs: null
  steps: 2
  batch_size: 4
  accumulate: 1
  clip: null
  state: keep
  local:
  - 1.*
  state_at: site
  switch: null
  autocast: null
  tf32: false
  deterministic: true
  compile: false
  cuda_graphs: false
server:
  optimizer:
    name: adam
    lr: 0.05
    eps: 0.001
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
eval:
  every: 1
  batch_size: 256
  where: auto
  clients: null
  per_client: false
  finetune: null
stop:
  metric: personal.loss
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
  every: 1
  keep: 2
log:
  every: null
  trackers: []
cluster:
  workers: 0
  threads: 1
  device: cpu
  transport: gloo
  group_size: null
  loader_workers: 0
  parallel: null
  ranks: null
  site_dir: null
  heartbeat_timeout: 30.0
  reconnect_timeout: 600.0
  tls: null
  proxy: null
out: /tmp/stored_run_2/run
