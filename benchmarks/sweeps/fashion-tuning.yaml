# Picks each method's setting for fashion.yaml, on a seed that it does not use.
job: ../../examples/fashion-mnist.yaml
out: ../../runs/results/fashion-tuning
seed: 3
eval: {every: 1, batch_size: 2000}
stop: {target: 0.75, keep_best: false}
client.optimizer.lr: 0.1
variants:
  FedAvg: {grid: {client.optimizer.lr: [0.1, 0.2, 0.05]}}
  FedAvgM: {grid: {server.optimizer.momentum: [0.7, 0.5, 0.9]}}
  FedAdam: {server.optimizer: fedadam, grid: {server.optimizer.lr: [0.01, 0.003, 0.03]}}
  FedProx: {algorithm: fedprox, grid: {algorithm.mu: [0.1, 0.01, 1.0]}}
  SCAFFOLD: {algorithm: scaffold, grid: {client.optimizer.lr: [0.1, 0.2, 0.05]}}
table: {metrics: [test.accuracy], target: test.accuracy=0.75, select: rounds_to_target}
