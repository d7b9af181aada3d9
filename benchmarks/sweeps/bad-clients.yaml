# Robust aggregation, when 20 of 100 clients send their delta multiplied by -10.
task: {name: fashion-mnist, model: mlp, partition: {name: iid, clients: 100}}
out: ../../runs/results/bad-clients
rounds: 20
clients_per_round: 25
algorithm: parts.py:Saboteurs
client: {optimizer: {name: sgd, lr: 0.1}, batch_size: 60}
eval: {every: 20}
stop: {diverged: false}
grid: {seed: [0, 1, 2]}
variants:
  No bad clients, mean: {algorithm: fedavg}
  A fifth bad, mean:
  A fifth bad, median: {server.aggregate: median}
  A fifth bad, trimmed mean (0.3): {server.aggregate: {name: trimmed_mean, fraction: 0.3}}
table:
  metrics: {Test accuracy: test.accuracy}
