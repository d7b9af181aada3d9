# yaml-language-server: $schema=job.schema.json
# Try one batch:  fedloom run job.yaml --check
# Train:          fedloom run job.yaml             (again to resume; --overwrite starts anew)
# Change a key:   fedloom run job.yaml client.optimizer.lr=0.003 out=runs/other
task:
  name: task.py:Language   # the other keys are its constructor's arguments
  # data: data             # holds clients/NAME.txt and test.txt; without it, made-up sentences
# To tune a pretrained model instead, install the llm extra, lower the rate to 0.001, and use the built-in task:
# task:
#   name: sft
#   model: HuggingFaceTB/SmolLM2-135M-Instruct
#   data: data             # a JSON Lines file for each client, with "prompt" and "answer"
#   validation: 0.1
#   lora: {r: 8}
rounds: 16
clients_per_round: 1.0     # a fraction, here everyone; or a count such as 2
client:
  optimizer: {name: adamw, lr: 0.01}    # any torch.optim class, with its arguments
  steps: 5                 # or epochs
  batch_size: 8
algorithm: fedavg          # or scaffold, fednova, {name: fedprox, mu: 0.01}
eval:
  every: 2                 # in rounds; also before the first and after the last
  per_client: true         # the report then shows how results differ between clients
cluster:
  workers: 2               # processes, each on a GPU if there is one; 0 trains in one process, for a debugger
# log: {trackers: tensorboard}
out: runs/language
