# Rounds to an accuracy of 0.75 on Fashion-MNIST, with the settings that fashion-tuning.yaml picks.
job: ../../examples/fashion-mnist.yaml
out: ../../runs/results/fashion
eval: {every: 1, batch_size: 2000}
stop: {target: 0.75, keep_best: false}
client.optimizer.lr: 0.1
grid: {seed: [0, 1, 2]}
variants:
  FedAvg: {grid: {client.optimizer.lr: [0.2]}}
  FedAvgM: {grid: {server.optimizer.momentum: [0.5]}}
  FedAdam: {server.optimizer: fedadam, grid: {server.optimizer.lr: [0.03]}}
  FedProx: {algorithm: fedprox, grid: {algorithm.mu: [0.1]}}
  SCAFFOLD: {algorithm: scaffold, grid: {client.optimizer.lr: [0.1]}}
table: {metrics: [test.accuracy], target: test.accuracy=0.75}
