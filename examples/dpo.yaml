# Preference tuning that starts from the run of sft.yaml, with the same model and adapter.
# data/hh-helpful holds helpful-base's train.jsonl.gz and test.jsonl.gz (github.com/anthropics/hh-rlhf).
task:
  name: dpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/hh-helpful/train.jsonl.gz
  test: data/hh-helpful/test.jsonl.gz
  partition: {name: iid, clients: 4}
  max_examples: 100
  max_test_examples: 400
  max_length: 128
  lora: {r: 8, alpha: 16, targets: [q_proj, v_proj]}
  dtype: bfloat16
  attention: eager     # on a GPU, remove this
  beta: 0.1
init: runs/sft
rounds: 5
client:
  optimizer: {name: adamw, lr: 5e-4}
  steps: 5
  batch_size: 1        # little padding; on a GPU, raise it in place of accumulate
  accumulate: 4
cluster: {workers: 2}
out: runs/dpo
