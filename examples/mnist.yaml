# The pathological split of the FedAvg paper: each of 100 clients sees about two digits.
# torchvision downloads the data once. To use a folder of IDX files, add task.data=FOLDER.
task:
  name: mnist
  partition: {name: shards, clients: 100, shards_per_client: 2}
rounds: 100
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 10
out: runs/mnist
