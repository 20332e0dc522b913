#!/usr/bin/env bash
# Splits this machine's GPUs between the judge and the trainer, and runs both until the training ends.
#
#   scripts/split-gpus.sh JUDGE_GPUS TRAINER_GPUS COMMAND RECIPE [TRAINER FLAG...]
#   scripts/split-gpus.sh 0,1 2,3,4,5,6,7 ppo configs/ppo-gpu.yaml
#
# It runs in the active environment, which needs ".[train,vllm]". The judge is the recipe's.
# PORT, SERVE_FLAGS and ACCELERATE_CONFIG (FSDP by default) change the rest.
set -euo pipefail
[[ $# -ge 4 ]] || { sed -n '2,8s/^# \{0,1\}//p' "$0" >&2; exit 2; }
judge_gpus=$1 trainer_gpus=$2 command=$3 recipe=$4
shift 4
root=$(cd "$(dirname "$0")/.." && pwd)
command -v prometheus-train >/dev/null || PATH=$root/.venv/bin:$PATH
port=${PORT:-8000}

IFS=, read -ra trainers <<<"$trainer_gpus"
for gpu in "${trainers[@]}"; do
  [[ ,$judge_gpus, != *,$gpu,* ]] || { echo "GPU $gpu can't serve both the judge and the trainer." >&2; exit 2; }
done
# Prints the flags for `serve`, one a line. It fails now if the trainer would, once the judge has taken minutes to start.
of_recipe=$(python - "$recipe" "$@" <<'PYTHON'
import argparse, importlib.util, sys, yaml

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
for key in ("judge", "judge_max_length", "use_vllm"):
    parser.add_argument("--" + key, "--" + key.replace("_", "-"), nargs="?", const=True)
with open(sys.argv[1]) as recipe:
    parser.set_defaults(**yaml.safe_load(recipe))
keys, _ = parser.parse_known_args(sys.argv[2:])

if yaml.safe_load(str(keys.use_vllm or False)) and not importlib.util.find_spec("vllm"):
    sys.exit(f"The recipe samples with vLLM, which {sys.executable} lacks. Run: pip install \".[train,vllm]\"")
for flag, value in (("--judge", keys.judge), ("--max-length", keys.judge_max_length)):
    if value:
        print(f"{flag}={value}")
PYTHON
)
read -ra serve_flags <<<"${SERVE_FLAGS:-}"
while IFS= read -r flag; do [[ -z $flag ]] || serve_flags+=("$flag"); done <<<"$of_recipe"

prometheus-reward serve --gpus "$judge_gpus" --port "$port" ${serve_flags[@]+"${serve_flags[@]}"} &
judge=$!
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
until python -c 'import sys, httpx; httpx.get(sys.argv[1], trust_env=False).raise_for_status()' \
  "http://127.0.0.1:$port/health" 2>/dev/null; do
  kill -0 "$judge" 2>/dev/null || { echo "The judge didn't start." >&2; exit 1; }
  sleep 2
done

CUDA_VISIBLE_DEVICES=$trainer_gpus accelerate launch \
  --config_file "${ACCELERATE_CONFIG:-$root/configs/accelerate/fsdp.yaml}" --num_processes "${#trainers[@]}" \
  -m prometheus_train "$command" --config "$recipe" --judge_url "http://127.0.0.1:$port" "$@" &
wait $!
