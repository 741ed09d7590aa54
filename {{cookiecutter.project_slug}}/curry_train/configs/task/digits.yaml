# @package _global_
task:
  _target_: curry_train.tasks.digits.Digits
  fold: 0 # the part that validates
  folds: 5

model: # further keys go to its constructor: model.width=512
  _target_: curry_train.tasks.digits.MLP

optimizer:
  lr: 2e-3
