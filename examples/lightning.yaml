# Handwritten digits over four clients, each trained by Lightning.
task:
  name: lightning_task.py:LightningDigits
rounds: 10
client:
  optimizer: {lr: 0.3}             # the module makes its own optimizer, and takes only the rate
  epochs: 2
  batch_size: 32
eval: {every: 2}
out: runs/lightning
