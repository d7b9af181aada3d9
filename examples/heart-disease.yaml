# Four hospitals, each with its own table, learn to predict heart disease.
# data/heart-disease holds the four processed.*.data files of the UCI Heart Disease data set
# (Janosi, Steinbrunn, Pfisterer and Detrano). They have no header, and ? for a missing value.
task:
  name: csv
  data: data/heart-disease
  columns: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  target: num
  classes: [0, [1, 2, 3, 4]]       # no disease, or any
  categories: {cp: [1, 2, 3, 4], restecg: [0, 1, 2], slope: [1, 2, 3], thal: [3, 6, 7]}
  missing: {chol: [0], trestbps: [0]}
  validation: 0.3                  # held out at each hospital
rounds: 30
client:
  optimizer: {name: sgd, lr: 0.05}
  batch_size: 16
eval: {every: 5}
out: runs/heart-disease
