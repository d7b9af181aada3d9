# Handwritten digits over four clients, each trained by Hugging Face's Trainer.
task:
  name: trainer_task.py:TrainerDigits
rounds: 10
client:
  optimizer: {name: adamw, lr: 0.01}
  epochs: 2
  batch_size: 32
eval: {every: 2}
out: runs/trainer
