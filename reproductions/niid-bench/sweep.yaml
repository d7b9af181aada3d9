# The Fashion-MNIST table of Flower's niid_bench. ../README.md has the command, the results and the differences.
task: {name: task.py:NiidBench}
rounds: 50
client:
  optimizer: {name: sgd, lr: 0.01, momentum: 0.9, weight_decay: 1e-5}
  epochs: 10
  batch_size: 64
eval: {every: 1, batch_size: 500}
out: ../../runs/niid-bench
grid:
  task.split: [iid, dirichlet, 1-label, 2-labels, 3-labels]
  seed: [42, 43, 44]
variants:
  FedAvg:
  SCAFFOLD: {algorithm: scaffold, server.weighting: examples}
  Flower's SCAFFOLD: {algorithm: task.py:FlowerScaffold}
  FedProx: {algorithm: fedprox, grid: {algorithm.mu: [0.001, 0.01, 0.1, 1.0]}}
  FedNova: {algorithm: fednova}
table: {metrics: [best.test.accuracy], select: best.test.accuracy, digits: 4}
