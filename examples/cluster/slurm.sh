#!/bin/bash
# agent.toml on two nodes with 8 GPUs each. It has not been run.
#
#   sbatch examples/cluster/slurm.sh
#
# Submit it from a folder that both nodes see, with Reinforge's environment active. Submit it again
# to go on from the last checkpoint.
#SBATCH --job-name=reinforge
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-task=8
#SBATCH --cpus-per-task=64
#SBATCH --exclusive
#SBATCH --time=24:00:00
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RAY_USAGE_STATS_ENABLED=0
export RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT=300

# Ray starts on every node, runs the command on the first, and then stops all Ray processes on
# these nodes: hence --exclusive.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ray symmetric-run \
    --address "$head:6379" --min-nodes "$SLURM_JOB_NUM_NODES" \
    --num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus 8 \
    -- reinforge train examples/cluster/agent.toml --out runs/agent --resume \
    --set cluster.address=auto --set cluster.gpus=16 \
    --set cluster.learners=8 --set cluster.samplers=8
