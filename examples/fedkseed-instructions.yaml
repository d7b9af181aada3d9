# FedKSeed on Natural Instructions: a task for each client, and other tasks for the test.
# data/natural-instructions is a clone of github.com/allenai/natural-instructions. Needs the `llm` extra.
task:
  name: sft
  model: distilbert/distilgpt2
  data: data/natural-instructions/splits/default/train_tasks.txt
  test: data/natural-instructions/splits/default/test_tasks.txt
  max_test_examples: 25
  max_length: 256
  max_new_tokens: 32
rounds: 8
clients_per_round: 1
algorithm: {name: fedkseed, seeds: 4096, eps: 5.0e-4}
client:
  optimizer: {name: sgd, lr: 1.0e-6}
  steps: 50
  batch_size: 1
eval: {every: 8, batch_size: 1}
cluster: {workers: 1}
out: runs/fedkseed-instructions
