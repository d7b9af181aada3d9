# ResNet-18 with GroupNorm, and Adam on the server. Meant for a GPU.
# torchvision downloads the data once. To use a folder that holds cifar-100-python, add task.data=FOLDER.
task:
  name: cifar100
  model: resnet18-gn
  partition: {name: dirichlet, clients: 500, alpha: 0.1}
rounds: 2000
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 0.03}
  batch_size: 20
server:
  optimizer: {name: fedadam, lr: 0.003}
eval: {every: 50}
out: runs/cifar100
