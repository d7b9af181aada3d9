# Four hospitals together, pooled and alone. Each model is tested on 30% of every hospital's rows.
job: ../../examples/heart-disease.yaml
out: ../../runs/results/heart
task.name: parts.py:Hospitals
task.validation: 0
task.test_share: 0.3
eval: {every: 1000, per_client: true}
grid: {seed: [0, 1, 2]}
variants:
  Federated:
  Pooled: {algorithm: pooled}
  Cleveland alone: {task.only: cleveland}
  Hungary alone: {task.only: hungarian}
  Switzerland alone: {task.only: switzerland}
  Long Beach alone: {task.only: va}
table:
  metrics:
    All patients: test.accuracy
    Cleveland: per_client.test.cleveland.accuracy
    Hungary: per_client.test.hungarian.accuracy
    Switzerland: per_client.test.switzerland.accuracy
    Long Beach: per_client.test.va.accuracy
