#!/usr/bin/env bash
# Checks that the README's install line gives the vLLM of constraints.txt, and that the judge installs beside older libraries.
# It reads the packages' metadata, and installs nothing beyond .venv. UV names a uv command to use in place of .venv's.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ -n ${UV:-} ]] || scripts/setup.sh
export UV_HTTP_RETRIES=10 # A busy index is no reason to fail.

resolve() { # REQUIREMENTS [FLAG...], for a Linux machine with GPUs
  "${UV:-.venv/bin/uv}" pip compile - --quiet --no-annotate --python-platform x86_64-manylinux_2_34 "${@:2}" <<<"$1"
}

expect_pinned_vllm() {
  local got
  got=$(resolve "$@" | sed -n '/^vllm==/p')
  # Patch releases may differ.
  [[ ${got%.*} == "${pinned%.*}" ]] || { echo "$* gives ${got:-no vLLM}, but constraints.txt has $pinned." >&2; exit 1; }
}

pinned=$(grep '^vllm==' constraints.txt)
in_readme=$(sed -n 's/^pip install "\([^"]*vllm[^"]*\)".*/\1/p' README.md)
[[ -n $in_readme ]] || { echo 'README.md has no line such as: pip install ".[train,vllm]"' >&2; exit 1; }
expect_pinned_vllm "$in_readme" --python-version "$(cat .python-version)"
expect_pinned_vllm "$in_readme" --python-version "$(cat .python-version)" --constraint constraints.txt
resolve $'.[local]\ntorch==2.11.*\ntransformers==5.17.*\naccelerate==1.15.*' --python-version 3.12 >/dev/null
echo "$in_readme resolves to $pinned, with and without constraints.txt."
