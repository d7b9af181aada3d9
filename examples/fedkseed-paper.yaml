# NOT RUN: the full-size Dolly job of Qin et al. 2024, 120,000 steps of a model of 1.3 billion weights.
# It wants a GPU and the `llm` extra. For FedKSeed-Pro, add algorithm.pro=true algorithm.seeds=1024.
# fedloom reads no pickles: if the model's weights are not safetensors, save them so with
# save_pretrained and name that folder.
# data/dolly holds databricks-dolly-15k.jsonl (huggingface.co/datasets/databricks/databricks-dolly-15k).
task:
  name: sft
  model: datajuicer/LLaMA-1B-dj-refine-150B
  dtype: float16
  data: data/dolly
  partition: {name: dirichlet, clients: 200, alpha: 0.5}
  holdout: summarization
  max_length: 1024
rounds: 60
clients_per_round: 0.05
algorithm: {name: fedkseed, seeds: 4096, eps: 5.0e-4, directions: gaussian}
client:
  optimizer: {name: sgd, lr: 3.0e-7}
  steps: 200
  batch_size: 1
eval: {every: 10, batch_size: 1, where: workers}
cluster: {workers: 1}
out: runs/fedkseed-paper
