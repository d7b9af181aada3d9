# What each unit of differential privacy costs in accuracy. privacy-tuning.yaml has picked the settings.
task: {name: writers.py:Writers, data: data/femnist}
out: ../../runs/results/privacy
rounds: 3
privacy: {unit: example, clip: 1.0, epsilon: 3, delta: 1e-5}
client: {optimizer: {name: sgd}, batch_size: 245}
eval: {every: 100, batch_size: 4096}
stop: {diverged: false}
grid: {seed: [0, 1, 2]}
variants:
  example, 1 client: {task.clients: 1, client.optimizer.lr: 16, grid: {privacy.epsilon: [1, 3, 8]}}
  example, 4 clients: {task.clients: 4, client.optimizer.lr: 16, grid: {privacy.epsilon: [1, 3, 8]}}
  client, 212 clients:
    privacy.unit: client
    privacy.clip: 3
    rounds: 10
    client.optimizer.lr: 4
    client.batch_size: 50
    grid: {privacy.epsilon: [1, 3, 8]}
  client, 4 clients:
    privacy.unit: client
    privacy.clip: 0.3
    task.clients: 4
    client.optimizer.lr: 2
    grid: {privacy.epsilon: [1, 3, 8]}
  none, 1 client: {privacy: null, task.clients: 1, client.optimizer.lr: 8}
  none, 4 clients: {privacy: null, task.clients: 4, client.optimizer.lr: 8}
  none, 212 clients: {privacy: null, rounds: 10, client.optimizer.lr: 4, client.batch_size: 50}
table: {metrics: [test.accuracy, epsilon]}
