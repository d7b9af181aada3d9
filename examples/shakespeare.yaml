# Predict the next character, with a client for each speaking role.
# data/shakespeare holds the train/ and test/ folders that LEAF's preprocess.sh makes
# (github.com/TalwalkarLab/leaf).
task:
  name: shakespeare
  data: data/shakespeare
  hidden: 64                       # for a CPU; LEAF's model has 256 units in 2 layers, the defaults
  layers: 1
rounds: 40
clients_per_round: 10
client:
  optimizer: {name: sgd, lr: 2.0}
  steps: 30
  batch_size: 16
  clip: 1.0
server:
  optimizer: {name: sgd, lr: 1.0, momentum: 0.7}
eval: {every: 20}
out: runs/shakespeare
