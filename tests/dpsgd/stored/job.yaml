task: task.py:Stored
rounds: 2
out: run
privacy: {unit: example, clip: 1.0, epsilon: 3, delta: 1e-5, rounds: 3}
client: {batch_size: 4}
cluster: {workers: 0}
checkpoint: {every: 1, keep: 1}
