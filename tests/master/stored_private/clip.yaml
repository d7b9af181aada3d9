task: {name: task.py:Stored}
rounds: 2
client: {optimizer: {name: sgd, lr: 0.5}}
server: {clip: 0.1}
checkpoint: {keep: 1}
cluster: {workers: 0, device: cpu}
out: clip
