#!/usr/bin/env bash
# Checks that the README's install line gives the tested vLLM, and that the judge installs beside older libraries.
# It reads the packages' metadata, and installs nothing beyond .venv. UV names a uv command to use in place of .venv's.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -n ${UV:-} ]] || scripts/setup.sh
export UV_HTTP_RETRIES=10 # A busy index is no reason to fail.

resolve() { # REQUIREMENTS [FLAG...], for a Linux machine with GPUs
  "${UV:-.venv/bin/uv}" pip compile - --quiet --no-annotate --python-platform x86_64-manylinux_2_34 "${@:2}" <<<"$1"
}

expect_tested_vllm() {
  local got
  got=$(resolve "$@" | sed -n '/^vllm==/p')
  # Patch releases may differ.
  [[ ${got%.*} == "${tested%.*}" ]] || { echo "$* gives ${got:-no vLLM}, but the tests run on $tested." >&2; exit 1; }
}

tested=$(grep '^vllm==' constraints.txt)
in_readme=$(sed -n 's/^pip install "\([^"]*vllm[^"]*\)".*/\1/p' README.md)
[[ -n $in_readme ]] || { echo 'README.md has no line such as: pip install ".[train,vllm]"' >&2; exit 1; }
expect_tested_vllm "$in_readme" --python-version 3.11
expect_tested_vllm "$in_readme" --python-version 3.11 --constraint constraints.txt
resolve $'.[local]\ntorch==2.11.*\ntransformers==5.17.*\naccelerate==1.15.*' --python-version 3.12 >/dev/null
echo "$in_readme resolves to the tested vLLM, with and without constraints.txt."
