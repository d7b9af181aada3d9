# Each worker is a site of its own. The batch and rate are those of common.py.
task:
  name: silos.py:Silo
  parameters: 25000000
  site: "{worker}"
rounds: 8
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 20
cluster: {device: cpu}
