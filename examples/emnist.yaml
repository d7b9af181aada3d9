# Digits and letters, over clients of very unequal sizes.
# torchvision downloads the data once. To use a folder of IDX files, add task.data=FOLDER.
task:
  name: emnist
  split: balanced
  partition: {name: quantity, clients: 500, alpha: 1.0}
rounds: 200
clients_per_round: 20
client:
  optimizer: {name: sgd, lr: 0.1}
  batch_size: 20
out: runs/emnist
