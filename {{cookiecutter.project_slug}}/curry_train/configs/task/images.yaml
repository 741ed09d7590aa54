# @package _global_
task:
  _target_: curry_train.tasks.images.Images
  path: null # a folder with one folder for each class, or with train/ and val/; null for drawn shapes
  size: 32
  flip: false # true if a mirror image has the same class
  fold: 0 # the part that validates
  folds: 5
  test: 0.0 # the share held out for one last score

model: # further keys go to its constructor: model.width=64
  _target_: curry_train.tasks.images.ResNet

optimizer:
  lr: 2e-3

trainer:
  max_steps: 600
  batch_size: 32
  validate_every: 100
  workers: 2
