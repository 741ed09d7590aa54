seed: 0
run_dir: table
resume: null
finetune: null
fresh: []
pretrained: false
init:
  strategy: auto
  prior_bias: true
  residual: null
  rules: []
preflight:
  enabled: false
  only: false
  ignore: []
  thresholds: {}
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  weight_decay: 0.01
trainer:
  max_steps: 20
  batch_size: 64
  accumulate: 1
  warmup_steps: 50
  decay: cosine
  clip: 1.0
  monitor: val/loss
  goal: auto
  patience: 10
  log_every: 50
  validate_every: 50
  watch_every: 500
  checkpoint_every: 500
  keep_checkpoints: 3
  workers: 0
  device: auto
  precision: fp32
  compile: false
  strategy: ddp
  unused_parameters: false
wandb:
  mode: disabled
  project: curry_train
  entity: null
task:
  _target_: curry_train.tasks.table.Table
  path: visits.tsv
  target: score
  kind: auto
  drop: []
  categorical: []
  decimal: auto
  dayfirst: null
  encoding: utf-8
  fold: 0
  folds: 5
model:
  _target_: curry_train.tasks.table.MLP
  width: 8
