task: {name: task.py:Stored}
rounds: 3
clients_per_round: 2
algorithm: scaffold
client: {optimizer: {name: sgd, lr: 0.05, momentum: 0.9}, state: keep, steps: 2, batch_size: 4, local: ["1.*"], state_at: site}
server: {optimizer: {name: adam, lr: 0.05, eps: 0.001}}
eval: {every: 1}
stop: {metric: personal.loss}
checkpoint: {every: 1, keep: 2}
cluster: {workers: 0, device: cpu}
out: run
