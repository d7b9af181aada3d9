# DiLoCo with and without compression, and pooled training on as many tokens. results.csv has each run's bytes.
job: ../../examples/diloco.yaml
out: ../../runs/results/diloco
eval.every: 1000
grid: {seed: [0, 1, 2]}
variants:
  DiLoCo in fp32:
  DiLoCo in int4:
    compression: {name: int4, error_feedback: true, download: true}
  Pooled:
    algorithm: pooled
    client.batch_size: 16
    server.optimizer: {name: sgd}
table: {metrics: [test.loss, test.perplexity], against: DiLoCo in fp32}
