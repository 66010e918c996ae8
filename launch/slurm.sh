#!/usr/bin/env bash
# Runs bison-jax on the GPUs of a Slurm job, with a task for each GPU or for each node:
#   sbatch --nodes=2 --gpus-per-node=4 --ntasks-per-node=4 launch/slurm.sh train --config dd
#   sbatch --nodes=2 --gpus-per-node=4 --ntasks-per-node=1 launch/slurm.sh train --config dd
# Shortly before the time limit the run saves. The same command again resumes it.
# The same options of sbatch win over those below. For other memory give --mem-per-gpu, since
# Slurm refuses --mem beside it.
#SBATCH --job-name=bison
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-gpu=24G
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
set -euo pipefail

[[ ${SLURM_JOB_ID:-} && $# -gt 0 ]] || { echo "usage: sbatch OPTIONS $0 COMMAND..." >&2; exit 2; }
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export JAX_COORDINATOR_ADDRESS=${nodes%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))
export BISON_EXPECT_PLATFORM=${BISON_EXPECT_PLATFORM:-gpu}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # Some versions of srun do not inherit it.
unset BISON_HOSTS # JAX's own detection would give each task one GPU, however many it has.

task() {
  export JAX_NUM_PROCESSES=$SLURM_NTASKS JAX_PROCESS_ID=$SLURM_PROCID
  # Tasks that share a node, and each see all its GPUs, take one each.
  if ((SLURM_NTASKS > SLURM_JOB_NUM_NODES)) && [[ ${CUDA_VISIBLE_DEVICES:-,} == *,* ]]; then
    export JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID
  fi
  exec bison-jax "$@"
}

run() { srun --kill-on-bad-exit=1 bash -c "$(declare -f task); task \"\$@\"" task "$@"; }

[[ $1 == check || ${BISON_NO_CHECK:-} ]] || run check
run "$@"
