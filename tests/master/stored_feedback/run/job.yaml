task:
  name: /tmp/stored_feedback/task.py:Stored
rounds: 2
seed: 0
init: null
fork: null
clients_per_round: 1.0
algorithm:
  name: fedavg
client:
  optimizer:
    name: sgd
    lr: 0.5
  schedule:
    name: constant
    warmup: 0
    gamma: null
    every: null
    rounds: null
    floor: 0.0
  epochs: 1
  steps: null
  batch_size: 32
  accumulate: 1
  clip: null
  state: reset
  local: []
  state_at: null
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
  clip: 0.1
privacy: null
compression:
  name: topk
  fraction: 0.25
  error_feedback: true
  download: false
asynchronous: null
simulate: null
eval:
  every: 10
  batch_size: 256
  where: auto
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
  workers: 0
  threads: 1
  device: cpu
  transport: gloo
  encrypt: true
  group_size: null
  loader_workers: 0
  parallel: null
  ranks: null
  site_dir: null
  heartbeat_timeout: 30.0
  reconnect_timeout: 600.0
  tls: null
  proxy: null
out: /tmp/stored_feedback/run
