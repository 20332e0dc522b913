#!/usr/bin/env bash
# Lint, types and tests. Flags go to pytest. PROMETHEUS_REWARD_VLLM=/path/to/vllm adds the tests on a real server.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
mypy
# The test models are tiny, and more threads would only wait for each other.
OMP_NUM_THREADS=1 pytest "$@"
