# GRPO on each client's own questions, through TRL. grpo_task.py describes the files in data/questions.
task:
  name: grpo_task.py:Grpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/questions
  generations: 8       # answers to each question, whose rewards are compared
  max_new_tokens: 64
rounds: 10
client:
  optimizer: {name: adamw, lr: 1e-4}
  steps: 4
  batch_size: 2        # questions in a step
out: runs/grpo
