# Picks each side's setting for buffered.yaml from the same grid, on held-out training data and a seed of its own.
task: {name: writers.py:Writers, data: data/femnist, hidden: [64], tuning: true}
out: ../../runs/results/buffered-tuning
seed: 3
clients_per_round: 50
simulate: {seconds: {name: lognormal, sigma: 1.0}}
client: {optimizer: {name: sgd}, batch_size: 20}
server: {optimizer: {name: sgd}}
eval: {batch_size: 4096}
stop: {target: 0.85, keep_best: false}
grid: {client.optimizer.lr: [0.4, 0.8, 1.6], server.optimizer.lr: [1, 2, 4], server.optimizer.momentum: [0.5, 0.8]}
variants:
  # Both have 50 clients at work, are scored after every 50 uploads, and may take 2,500.
  Synchronous: {rounds: 50, eval.every: 1}
  Buffered: {rounds: 250, eval.every: 5, asynchronous.buffer: 10}
table: {metrics: [test.accuracy], target: test.accuracy=0.85, select: simulated_seconds_to_target}
