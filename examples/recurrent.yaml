# A recurrent model of one's own, on the data of shakespeare.yaml.
task:
  name: recurrent.py:Recurrent
  data: data/shakespeare
rounds: 20
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 1.0}
  steps: 10
  batch_size: 16
  clip: 1.0
out: runs/recurrent
