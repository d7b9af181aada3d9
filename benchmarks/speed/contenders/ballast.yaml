# The batch and rate are those of common.py. All else is a default.
task:
  name: fedloom_tasks.py:Ballast
  parameters: 25000000
  clients: 2
rounds: 10
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 20
