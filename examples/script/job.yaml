# An existing script trains each client. First run `python examples/script/make_data.py data/digits`.
include: [train.py]                # for a federation, since no import names it
task:
  name: task.py:Script
  script: train.py
  data: ../../data/digits/clients
  test: ../../data/digits/test.csv
  epochs: 5
rounds: 5
client: {optimizer: {lr: 0.3}, batch_size: 32}
eval: {every: 1}
out: ../../runs/script
