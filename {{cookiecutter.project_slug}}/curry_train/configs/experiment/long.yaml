# @package _global_
# experiment=long: train until validation stops improving. Copy this file to keep an experiment of your own.
optimizer:
  weight_decay: 0.1

trainer:
  max_steps: 20000
  warmup_steps: 500
  patience: 15
