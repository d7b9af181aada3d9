# Picks each side's rate for `buffered.py sites`, on a simulated clock, held-out training data and a seed of its own.
job: sites.yaml
out: ../../runs/results/sites-tuning
task.tuning: true
seed: 3
rounds: 150
grid: {client.optimizer.lr: [0.2, 0.4, 0.8, 1.6]}
variants:
  Synchronous:
  Buffered: {asynchronous: {buffer: 2, concurrency: 4}}
table: {metrics: [test.accuracy], target: test.accuracy=0.85, select: simulated_seconds_to_target}
