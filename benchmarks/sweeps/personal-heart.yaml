# Personal models at four hospitals.
job: ../../examples/heart-disease.yaml
out: ../../runs/results/personal-heart
task.name: parts.py:Hospitals
eval: {every: 1000, per_client: true}
stop.keep_best: false
grid: {seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
variants:
  FedAvg:
  FedAvg, fine-tuned: {eval.finetune.steps: 10}
  Local: {algorithm: local}
  FedPer: {client.local: [1.bias]}
  Ditto: {algorithm: {name: ditto, mu: 0.1}}
table:
  against: Local
  metrics:
    All patients: [personal.accuracy, validation.accuracy]
    Cleveland: [per_client.personal.cleveland.accuracy, per_client.validation.cleveland.accuracy]
    Hungary: [per_client.personal.hungarian.accuracy, per_client.validation.hungarian.accuracy]
    Switzerland: [per_client.personal.switzerland.accuracy, per_client.validation.switzerland.accuracy]
    Long Beach: [per_client.personal.va.accuracy, per_client.validation.va.accuracy]
