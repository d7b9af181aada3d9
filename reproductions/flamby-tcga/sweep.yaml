# FLamby's benchmark on Fed-TCGA-BRCA. ../README.md has the command, the results and the differences.
task: {name: task.py:Survival, data: ../../data/tcga-brca}
rounds: 5
client: {optimizer: {name: sgd, lr: 0.01}, steps: 100, batch_size: 8}
eval: {batch_size: 222}            # the whole test set, since the C-index counts the pairs within a batch
out: ../../runs/flamby-tcga
grid: {seed: [42, 43, 44, 45, 46]}
variants:
  Pooled:
    <<: &alone {rounds: 1, client.epochs: 1, client.optimizer: {name: adam, lr: 0.1}}  # task.py lists all 30 passes
    task.only: pooled
  Region 0 alone: {<<: *alone, task.only: region0}
  Region 1 alone: {<<: *alone, task.only: region1}
  Region 2 alone: {<<: *alone, task.only: region2}
  Region 3 alone: {<<: *alone, task.only: region3}
  Region 4 alone: {<<: *alone, task.only: region4}
  Region 5 alone: {<<: *alone, task.only: region5}
  FedAvg:
    client.optimizer.lr: 0.1
  FedProx:
    algorithm: {name: fedprox, mu: 0.1}
    client.optimizer.lr: 0.1
  SCAFFOLD:
    algorithm: scaffold
    server.weighting: examples
  FedAdagrad:
    server.optimizer: {name: fedadagrad, lr: 1.0, beta1: 0.9, tau: 1e-8}
  FedAdam:
    server.optimizer: {name: fedadam, lr: 0.1, betas: [0.9, 0.999], tau: 1e-8}
  FedYogi:
    server.optimizer: {name: fedyogi, lr: 0.1, betas: [0.9, 0.999], tau: 1e-8}
table: {metrics: [test.c_index]}
