# Simulated time and uploads to an accuracy of 0.85, with the settings that buffered-tuning.yaml picks.
task: {name: writers.py:Writers, data: data/femnist, hidden: [64]}
out: ../../runs/results/buffered
clients_per_round: 50
simulate: {seconds: {name: lognormal, sigma: 1.0}}
client: {optimizer: {name: sgd}, batch_size: 20}
server: {optimizer: {name: sgd, momentum: 0.5}}
eval: {batch_size: 4096}
stop: {target: 0.85, keep_best: false}
grid: {seed: [0, 1, 2]}
variants:
  # Both have 50 clients at work, and are scored after every 50 uploads.
  Synchronous: {rounds: 200, eval.every: 1, client.optimizer.lr: 1.6, server.optimizer.lr: 2}
  Buffered: {rounds: 1000, eval.every: 5, client.optimizer.lr: 0.8, server.optimizer.lr: 1, asynchronous.buffer: 10}
table: {metrics: [test.accuracy], target: test.accuracy=0.85}
