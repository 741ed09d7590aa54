# @package _global_
task:
  _target_: curry_train.tasks.text.Text
  path: null # a text file; null for a part of Python's manual
  context: 64
  encoding: utf-8
  test: 0.0 # the share at the end, held out for one last score

model: # further keys go to its constructor: model.depth=6
  _target_: curry_train.tasks.text.Decoder

optimizer:
  lr: 3e-3
  weight_decay: 0.1

trainer:
  max_steps: 1000
  batch_size: 32
  decay: linear
  validate_every: 500
