seed: 0
run_dir: text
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
  lr: 0.003
  weight_decay: 0.1
trainer:
  max_steps: 20
  batch_size: 32
  accumulate: 1
  warmup_steps: 50
  decay: linear
  clip: 1.0
  monitor: val/loss
  goal: auto
  patience: null
  log_every: 50
  validate_every: 500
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
  _target_: curry_train.tasks.text.Text
  path: story.txt
  context: 8
  encoding: utf-8
model:
  _target_: curry_train.tasks.text.Decoder
  width: 8
  depth: 1
  heads: 2
