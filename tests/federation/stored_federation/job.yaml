task: {name: csv, data: "site:heart", features: [age, chol], target: ill, classes: [0, 1]}
rounds: 2
algorithm: scaffold
client: {optimizer: {name: sgd, lr: 0.1}, batch_size: 16}
checkpoint: {keep: 1}
cluster: {workers: 1, device: cpu}
