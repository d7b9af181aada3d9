# pFedMe's comparison of logistic regressions on MNIST. ../README.md has the command, the results and the differences.
task: {name: task.py:TwoDigits}
rounds: 800
clients_per_round: 5
client: {optimizer: {name: sgd, lr: 0.005}, steps: 20, batch_size: 20}
eval: {every: 10, batch_size: 2000}
out: ../../runs/pfedme
variants:
  FedAvg:
  pFedMe: {algorithm: task.py:PFedMe}
  Per-FedAvg: &meta {algorithm: task.py:PerFedAvg, client.steps: 40, eval.finetune.steps: 1}
  Per-FedAvg, keeping both steps: {<<: *meta, algorithm.steps_back: false}
table: {metrics: [test.accuracy, personal_test.accuracy], digits: 4}
