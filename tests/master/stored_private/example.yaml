task: {name: task.py:Stored}
rounds: 2
client: {steps: 2, batch_size: 4}
privacy: {unit: example, clip: 1, noise: 2, delta: 1e-5}
checkpoint: {keep: 1}
cluster: {workers: 0, device: cpu}
out: example
