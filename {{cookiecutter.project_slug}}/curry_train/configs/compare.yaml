defaults:
  - train
  - _self_

strategies: [default, xavier, kaiming, auto]
seeds: 3
