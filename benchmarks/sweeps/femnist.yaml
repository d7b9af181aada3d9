# FedAvg on FEMNIST's digits, with and without compression.
job: ../../examples/femnist.yaml
out: ../../runs/results/femnist
eval.every: 1000
grid: {seed: [0, 1, 2]}
variants:
  fp32:
  int8: {compression: int8}
table:
  metrics: {Test accuracy: test.accuracy, "Bytes up, a round": client_bytes_up}
