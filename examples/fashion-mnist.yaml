# Clothes, over 100 clients that each see a few kinds only.
# torchvision downloads the data once. With Debian's dataset-fashion-mnist package,
# add task.data=/usr/share/datasets/fashion-mnist.
task:
  name: fashion-mnist
  model: mlp
  partition: {name: dirichlet, clients: 100, alpha: 0.1}
rounds: 100
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 50
out: runs/fashion-mnist
