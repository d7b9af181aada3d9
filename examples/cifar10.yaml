# ResNet-18 with BatchNorm, random crops and flips. Meant for a GPU.
# torchvision downloads the data once. To use a folder that holds cifar-10-batches-py, add task.data=FOLDER.
task:
  name: cifar10
  model: resnet18
  partition: {name: dirichlet, clients: 100, alpha: 0.5}
rounds: 500
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 0.05, weight_decay: 5e-4}
  schedule: cosine
  batch_size: 50
out: runs/cifar10
