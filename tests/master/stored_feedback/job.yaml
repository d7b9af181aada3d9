task: {name: task.py:Stored}
rounds: 2
client: {optimizer: {name: sgd, lr: 0.5}}
server: {clip: 0.1}
compression: {name: topk, fraction: 0.25, error_feedback: true}
checkpoint: {keep: 1}
cluster: {workers: 0, device: cpu}
out: run
