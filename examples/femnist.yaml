# Handwritten digits, with a client for each writer.
# data/femnist holds the train/ and test/ folders that LEAF's preprocess.sh makes
# (github.com/TalwalkarLab/leaf), or TensorFlow Federated's fed_emnist_*.h5 files.
task:
  name: femnist
  data: data/femnist
  only_digits: true
seed: 0
rounds: 100
clients_per_round: 10
algorithm: fedavg
client:
  optimizer: {name: sgd, lr: 0.1}
  epochs: 1
  batch_size: 10
server:
  optimizer: {name: sgd, lr: 1.0}
eval: {every: 10, batch_size: 256}
cluster: {workers: 2, threads: 1, device: auto, transport: gloo}
out: runs/femnist
