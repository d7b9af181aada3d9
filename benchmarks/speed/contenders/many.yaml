# The cohort, batch and rate are those of common.py. All else is a default.
task:
  name: fedloom_tasks.py:Many
  data: ../.work/fashion  # written by ../prepare.py
rounds: 10
clients_per_round: 100
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 20
