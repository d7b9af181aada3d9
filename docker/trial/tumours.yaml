# The trial federation's job: three sites learn to tell malignant tumours from benign ones.
task:
  name: csv
  data: site:tumours
  features: [mean radius, mean texture, mean smoothness, mean concavity, worst area, worst symmetry]
  target: diagnosis
  classes: [benign, malignant]
  validation: 0.25
rounds: 20
client: {optimizer: {name: sgd, lr: 0.1}}
cluster: {workers: 3}
