# yaml-language-server: $schema=job.schema.json
# Try one batch:  fedloom run job.yaml --check
# Train:          fedloom run job.yaml             (again to resume; --overwrite starts anew)
# Change a key:   fedloom run job.yaml client.optimizer.lr=0.003 out=runs/other
task:
  name: task.py:Table      # the other keys are its constructor's arguments
  # data: data             # holds a CSV file for each site; without it, made-up rows
  features: [age, dose, weight]
  target: outcome
rounds: 20
clients_per_round: 1.0     # a fraction, here everyone; or a count such as 2
client:
  optimizer: {name: sgd, lr: 0.1}       # any torch.optim class, with its arguments
  epochs: 1                # or steps
  batch_size: 16
algorithm: fedavg          # or scaffold, fednova, {name: fedprox, mu: 0.01}
eval:
  every: 2                 # in rounds; also before the first and after the last
  per_client: true         # the report then shows how results differ between clients
cluster:
  workers: 2               # processes, each on a GPU if there is one; 0 trains in one process, for a debugger
# log: {trackers: tensorboard}
out: runs/table
