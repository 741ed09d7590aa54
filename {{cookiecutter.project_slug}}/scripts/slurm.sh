#!/bin/bash
# sbatch scripts/slurm.sh [key=value ...]
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# The seconds that torchrun lets its workers save for. Keep it a little under the signal's, above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):$((20000 + SLURM_JOB_ID % 10000))" \
    -m curry_train.train "run_dir=runs/job-$SLURM_JOB_ID" resume=latest "$@" &
step=$!

# Two minutes before the time limit: let the run save, then queue the job again. It resumes in the same folder.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$step"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$step"
