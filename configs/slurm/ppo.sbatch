#!/usr/bin/env bash
# The judge on the first machine and the trainer on the others, where each rank samples with a vLLM of its own.
# From the repository's root, in an environment that has ".[train,vllm]" and that all machines can read:
#   sbatch configs/slurm/ppo.sbatch
# A requeued job carries on from its last checkpoint.
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail
for command in prometheus-train vllm; do
  command -v "$command" >/dev/null ||
    { echo "Can't find $command. Submit from an environment with: pip install \".[train,vllm]\"" >&2; exit 1; }
done

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=$((${#nodes[@]} - 1))
# A key for this job alone. srun hands it on in the environment.
PROMETHEUS_REWARD_API_KEY=$(python -c 'import secrets; print(secrets.token_urlsafe())')
export PROMETHEUS_REWARD_API_KEY

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" \
  prometheus-reward serve --gpus 0,1,2,3,4,5,6,7 --host 0.0.0.0 &

# The trainer waits for the judge, up to its deadline.
srun --nodes="$trainers" --ntasks-per-node=1 --exclude="${nodes[0]}" --kill-on-bad-exit bash -c "
  accelerate launch --config_file configs/accelerate/fsdp.yaml --num_machines $trainers \
    --num_processes $((trainers * 8)) --machine_rank \$SLURM_PROCID --main_process_ip ${nodes[1]} \
    --main_process_port 29500 -m prometheus_train ppo --config configs/ppo-gpu.yaml \
    --judge_url http://${nodes[0]}:8000"
