# Supervised tuning of a small chat model with LoRA, sized for two CPU cores. Needs the llm extra.
# data/dolly holds databricks-dolly-15k.jsonl (huggingface.co/datasets/databricks/databricks-dolly-15k).
task:
  name: sft
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/dolly
  partition: {name: dirichlet, clients: 4, alpha: 0.5}   # by category
  holdout: closed_qa
  max_examples: 64
  max_test_examples: 200
  max_length: 256
  lora: {r: 8, alpha: 16, targets: [q_proj, v_proj]}
  dtype: bfloat16
  attention: eager     # on a GPU, remove this
rounds: 4
client:
  optimizer: {name: adamw, lr: 1e-3}
  steps: 4
  batch_size: 1        # no padding; on a GPU, raise it in place of accumulate
  accumulate: 4
eval: {batch_size: 1}
cluster: {workers: 2}
out: runs/sft
