# The four hospitals of heart-disease.yaml, where no patient's row spends more than ε = 3:
# not in training, in the scaling of the columns, or in the figures on validation data.
task:
  name: csv
  data: data/heart-disease
  columns: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  target: num
  classes: [0, [1, 2, 3, 4]]
  categories: {cp: [1, 2, 3, 4], restecg: [0, 1, 2], slope: [1, 2, 3], thal: [3, 6, 7]}
  missing: {chol: [0], trestbps: [0]}
  validation: 0.3
  metrics: [auroc]
privacy: {unit: example, clip: 1.0, epsilon: 3, delta: 1e-5}
rounds: 30
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 16
out: runs/heart-disease-private
