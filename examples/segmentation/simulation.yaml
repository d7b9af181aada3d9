# One folder of cases, dealt out to four sites, against training on all of it. Both hold out the same cases.
job: job.yaml
task.data: ../../data/hippocampus
task.partition: {name: iid, clients: 4}
out: ../../runs/segmentation-simulation
variants:
  Four sites:
  Pooled: {algorithm: pooled}
table: {metrics: [validation.dice]}
