# Your own pictures, as data/pictures/train/CLIENT/CLASS/*.jpg and data/pictures/test/CLASS/*.jpg.
# For pictures in train/CLASS/, add a partition to make the clients.
task:
  name: image-folder
  data: data/pictures
  classes: [cat, dog]
  size: 64
  model: cnn
  augment: true
rounds: 50
client:
  optimizer: {name: sgd, lr: 0.02}
  batch_size: 16
out: runs/image-folder
