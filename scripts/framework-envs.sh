#!/usr/bin/env bash
# Makes DIR/verl and DIR/openrlhf, the environments of tests/reward/integrations/test_frameworks.py, which takes DIR in
# PROMETHEUS_REWARD_FRAMEWORKS. Each has a CPU's worth of its framework: enough for the code that asks for a reward.
set -euo pipefail
folder=$(realpath -m "${1:?Usage: scripts/framework-envs.sh DIR}")
cd "$(dirname "$0")/.."
torch=$(grep '^torch==' constraints.txt)

scripts/setup.sh
export UV_HTTP_RETRIES=10

install() { # NAME PIP-ARGUMENT...
  # verl runs on no later Python. The variable is for pyenv, which otherwise follows .python-version.
  [[ -d $folder/$1 ]] || PYENV_VERSION=3.12 python3.12 -m venv --without-pip "$folder/$1"
  .venv/bin/uv pip install --quiet --python "$folder/$1/bin/python" "${@:2}"
}

# verl imports a web server that it counts on vLLM to bring.
install verl "$torch" verl==0.9.1 fastapi uvicorn --editable .
# Its other requirements need a GPU to build. It talks to us over HTTP, so it needs nothing of ours.
install openrlhf "$torch" transformers==5.15.0 aiohttp datasets jinja2 pylatexenc
install openrlhf --no-deps openrlhf==0.11.2
