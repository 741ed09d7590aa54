# wandb sweep scripts/wandb_sweep.yaml, then: wandb agent SWEEP_ID
method: bayes
metric:
  name: val/loss
  goal: minimize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.01
  trainer.batch_size:
    values: [32, 64, 128]
command:
  - ${env}
  - python
  - -m
  - curry_train.train
  - wandb.mode=online
  - ${args_no_hyphens}
