#!/usr/bin/env bash
# The in-process engine on a GPU: its equality tests, the benchmark and two profiles. Logs go to runs/gpu-checks, or OUT.
# DATA is mt_bench_eval.json from prometheus-eval. --tiny needs no GPU, and shows only that the steps run.
set -euo pipefail

data=${1:-} size=${2:-}
if [[ ! -f $data || $# -gt 2 || ( -n $size && $size != --tiny ) ]]; then
  echo "Usage: $0 DATA [--tiny], where DATA is the file mt_bench_eval.json" >&2
  exit 2
fi
data=$(realpath "$data")
root=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${OUT:-$root/runs/gpu-checks}")
cd "$root"
export PATH=$root/.venv/bin:$PATH PYTHONPATH=$root/reward:$root/trainers${PYTHONPATH:+:$PYTHONPATH}

if [[ $size == --tiny ]]; then
  model=$out/tiny-model tests=every_step one_pass_rows=4 critique_rows=2 profile_rows=2 critique_tokens=3
  (cd tests && python -c 'import sys, tiny; tiny.save(sys.argv[1])' "$model")
else
  model=mistral-7b-shape tests= one_pass_rows=320 critique_rows=8,64 profile_rows=64 critique_tokens=134
  # Without this, the tests would skip and the benchmark would take days.
  python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    { echo "torch finds no GPU. To try the steps on a CPU, add --tiny." >&2; exit 1; }
fi
mkdir -p "$out"

failed=()
step() { # A step that fails doesn't stop the others.
  local name=$1
  shift
  echo "== $name"
  "$@" 2>&1 | tee "$out/$name.log" || failed+=("$name")
}
benchmark() { python scripts/benchmark.py "$1" "$data" --model "$model" "${@:2}"; }

step machine python -c '
import torch, transformers
names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(f"torch {torch.__version__}, transformers {transformers.__version__}, GPUs: {names}")'
step tests python -m pytest -q tests/reward/engines/test_local_engine.py -k "$tests"
step one-pass benchmark judge --load mt-bench,rl-8-long --rows $one_pass_rows --methods 0-response-last,0-published
step critiques benchmark judge --load mt-bench --rows $critique_rows --critique-tokens $critique_tokens \
  --methods peer-1,1-published,3-published
step one-pass-profile benchmark profile --rows $profile_rows --method 0-response-last
step critiques-profile benchmark profile --rows $profile_rows --method 3-published

if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}. The logs are in $out." >&2
  exit 1
fi
echo "All steps passed. The logs are in $out."
