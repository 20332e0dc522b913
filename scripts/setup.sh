#!/usr/bin/env bash
# Makes .venv with the tested versions. Does nothing if it is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(cat pyproject.toml constraints.txt <(pwd) | cksum)
[[ $(cat .venv/installed 2>/dev/null) == "$wanted" ]] && exit 0

python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  { echo "Python 3.11 or later is needed. Name one in PYTHON." >&2; exit 1; }
"$python" -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
echo "$wanted" >.venv/installed
