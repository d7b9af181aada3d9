# Four sites with a quarter of FEMNIST's writers each. sites.csv makes the last ten times slower than the others.
task: {name: writers.py:Sites, data: data/femnist}
rounds: 1000
simulate: {seconds: sites.csv}
client: {optimizer: {name: sgd, lr: 0.4}, batch_size: 20, steps: 20}
eval: {every: 1, batch_size: 4096, per_client: true}
stop: {target: 0.85, keep_best: false}
