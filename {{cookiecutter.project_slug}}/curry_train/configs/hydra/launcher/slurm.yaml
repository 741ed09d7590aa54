# A sweep as Slurm jobs: -m hydra/launcher=slurm, and changes such as hydra.launcher.partition=NAME
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
timeout_min: 240
signal_delay_s: 120 # this long before its time limit, a job saves and is queued again
max_num_timeout: 100 # how often
