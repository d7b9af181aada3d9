# The slow site alone has the eights and nines. Both sides train for 30 simulated seconds.
job: sites.yaml
out: ../../runs/results/sites-skewed
task.skewed: true
eval.every: 1000
stop: {keep_best: false}
grid: {seed: [0, 1, 2]}
variants:
  Synchronous: {rounds: 30}
  Buffered: {rounds: 330, asynchronous: {buffer: 2, concurrency: 4}}
table:
  metrics:
    Simulated seconds: simulated_seconds
    All sites: test.accuracy
    A fast site: per_client.test.0.accuracy
    The slow site: per_client.test.3.accuracy
