# Personal models on Fashion-MNIST with skewed labels.
job: ../../examples/fedper.yaml
out: ../../runs/results/personal-fashion
client.local: []
eval: {every: 1000, per_client: true}
stop.keep_best: false
grid: {seed: [0, 1]}
variants:
  FedAvg:
  FedAvg, fine-tuned: {eval.finetune.steps: 45}
  Local: {algorithm: local}
  FedPer: {client.local: ["5.*"]}
  Ditto: {algorithm: {name: ditto, mu: 0.1}}
table:
  against: Local
  metrics:
    All examples: [personal.accuracy, validation.accuracy]
    Worst client: [personal.worst.accuracy, validation.worst.accuracy]
