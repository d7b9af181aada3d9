task: {name: task.py:Stored}
rounds: 2
clients_per_round: 0.5
client: {steps: 2, batch_size: 4}
privacy: {clip: 0.1, epsilon: 4, rounds: 4, delta: 1e-5}
checkpoint: {keep: 1}
cluster: {workers: 0, device: cpu}
out: client
