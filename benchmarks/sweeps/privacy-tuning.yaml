# Picks each row's setting for privacy.yaml, at one budget, on held-out training data and a seed of its own.
task: {name: writers.py:Writers, data: data/femnist, tuning: true}
out: ../../runs/results/privacy-tuning
seed: 3
rounds: 3
privacy: {unit: example, clip: 1.0, epsilon: 3, delta: 1e-5}
client: {optimizer: {name: sgd}, batch_size: 245}
eval: {every: 100, batch_size: 4096}
stop: {diverged: false}
variants:
  example, 1 client: {task.clients: 1, grid: {client.optimizer.lr: [1, 2, 4, 8, 16, 32]}}
  example, 4 clients: {task.clients: 4, grid: {client.optimizer.lr: [1, 2, 4, 8, 16, 32]}}
  client, 212 clients:
    privacy.unit: client
    rounds: 10
    client.batch_size: 50
    grid: {client.optimizer.lr: [1, 2, 4], privacy.clip: [0.3, 1, 3]}
  client, 4 clients:
    {privacy.unit: client, task.clients: 4, grid: {client.optimizer.lr: [1, 2, 4], privacy.clip: [0.3, 1, 3]}}
  none, 1 client: {privacy: null, task.clients: 1, grid: {client.optimizer.lr: [1, 2, 4, 8, 16, 32]}}
  none, 4 clients: {privacy: null, task.clients: 4, grid: {client.optimizer.lr: [1, 2, 4, 8, 16, 32]}}
  none, 212 clients: {privacy: null, rounds: 10, client.batch_size: 50, grid: {client.optimizer.lr: [1, 2, 4]}}
table: {metrics: [test.accuracy], select: test.accuracy, tune: [client.optimizer.lr, privacy.clip]}
