# Tune every weight of distilgpt2 with forward passes alone, in 17.6 KB a client and round.
# 1,000 steps in sequence take about a quarter of an hour on one CPU core. Needs the `llm` extra.
# data/dolly holds databricks-dolly-15k.jsonl (huggingface.co/datasets/databricks/databricks-dolly-15k).
task:
  name: sft
  model: distilbert/distilgpt2
  data: data/dolly
  partition: {name: dirichlet, clients: 20, alpha: 0.5}
  holdout: general_qa
  max_test_examples: 150
  max_length: 1024
  max_new_tokens: 32
rounds: 5
clients_per_round: 1
algorithm: {name: fedkseed, seeds: 4096, eps: 5.0e-4}
client:
  optimizer: {name: sgd, lr: 3.0e-7}
  steps: 200
  batch_size: 1
eval: {every: 5, batch_size: 1}
cluster: {workers: 1}
out: runs/fedkseed
