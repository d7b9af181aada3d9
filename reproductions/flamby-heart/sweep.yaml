# FLamby's benchmark on Fed-Heart-Disease. ../README.md has the command, the results and the differences.
task: {name: task.py:Heart, data: ../../data/heart-disease}
rounds: 15
client: {optimizer: {name: sgd, lr: 0.001}, steps: 100, batch_size: 4}
eval: {every: 5}
out: ../../runs/flamby-heart
grid: {seed: [42, 43, 44, 45, 46]}
variants:
  Pooled:
    <<: &alone {rounds: 1, client.epochs: 50, client.optimizer.name: adam}
    algorithm: pooled
    task.scale_together: true
  Cleveland alone: {<<: *alone, task.only: cleveland}
  Hungary alone: {<<: *alone, task.only: hungarian}
  Switzerland alone: {<<: *alone, task.only: switzerland}
  Long Beach alone: {<<: *alone, task.only: va}
  FedAvg:
  FedProx:
    algorithm: {name: fedprox, mu: 0.01}
  SCAFFOLD:
    algorithm: scaffold
    server.weighting: examples
  Cyclic:
    algorithm: task.py:Cyclic
    client.optimizer.lr: 0.01
  Cyclic, as FLamby scores it: {task.only: cleveland, rounds: 4, client.optimizer.lr: 0.01}
  FedAdagrad:
    client.optimizer.lr: 0.003162
    server.optimizer: {name: fedadagrad, lr: 0.316228, beta1: 0.9, tau: 1e-8}
  FedAdam:
    client.optimizer.lr: 0.01
    server.optimizer: {name: fedadam, lr: 0.01, betas: [0.9, 0.999], tau: 1e-8}
  FedYogi:
    client.optimizer.lr: 0.003162
    server.optimizer: {name: fedyogi, lr: 0.01, betas: [0.9, 0.999], tau: 1e-8}
table: {metrics: [test.accuracy]}
