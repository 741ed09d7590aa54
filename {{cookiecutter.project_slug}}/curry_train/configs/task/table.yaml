# @package _global_
task:
  _target_: curry_train.tasks.table.Table
  path: null # a CSV, TSV or Parquet file; null for a made-up sample
  target: null # the column to predict
  kind: auto # classification or regression
  drop: [] # columns to leave out
  categorical: [] # columns to read as categories, whatever they look like
  decimal: auto # point or comma
  dayfirst: null # whether 01/02/2024 is in February
  encoding: utf-8
  fold: 0 # the part that validates
  folds: 5

model: # further keys go to its constructor: model.width=256
  _target_: curry_train.tasks.table.MLP

trainer:
  validate_every: 50
  patience: 10
