# FedPer (Arivazhagan et al. 2019): 20 clients share a network's body, and each keeps a last layer of its own.
#
#     fedloom run examples/fedper.yaml
#
# torchvision downloads the data once. With Debian's dataset-fashion-mnist package,
# add task.data=/usr/share/datasets/fashion-mnist.
task:
  name: fashion-mnist
  model: mlp
  partition: {name: dirichlet, clients: 20, alpha: 0.1}
  validation: 0.25                 # each client's model is scored on a quarter of its own data
rounds: 30
client:
  local: ["5.*"]                   # the last layer, by its names in the state_dict
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 50
out: runs/fedper
