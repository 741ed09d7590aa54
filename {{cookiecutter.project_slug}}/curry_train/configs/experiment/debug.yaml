# @package _global_
# experiment=debug: a few steps in one process, with every step logged.
trainer:
  max_steps: 20
  log_every: 1
  validate_every: 10
  workers: 0
  device: cpu

wandb:
  mode: disabled
