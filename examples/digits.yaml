# The demo: scikit-learn's handwritten digits, which need no download, over 20 clients with skewed labels.
task:
  name: digits
  partition: {name: dirichlet, clients: 20, alpha: 0.5}
rounds: 60
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 0.2}
  epochs: 2
  batch_size: 16
eval: {every: 5}
cluster: {workers: 2}
out: runs/digits
