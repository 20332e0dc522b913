#!/usr/bin/env bash
# PPO on a CPU: trains SmolLM2-135M against SmolLM2-360M and prints completions from before and after.
# Flags are passed on, such as: --seed 1 --output_dir runs/seed-1
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# glibc would hand each large tensor back to the system and fault it in again.
export MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=2000000000 MALLOC_TOP_PAD_=268435456
exec .venv/bin/prometheus-train ppo --config configs/ppo-cpu.yaml "$@"
