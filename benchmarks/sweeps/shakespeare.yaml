# FedAvgM on Shakespeare's roles.
job: ../../examples/shakespeare.yaml
out: ../../runs/results/shakespeare
eval.every: 1000
grid: {seed: [0, 1, 2]}
variants: {FedAvgM: {}}
table:
  metrics: {Test accuracy: test.accuracy}
