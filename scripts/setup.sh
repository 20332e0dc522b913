#!/usr/bin/env bash
# Makes .venv with the tested versions. Does nothing if it is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(cat pyproject.toml constraints.txt <(pwd) | cksum)
[[ $(cat .venv/installed 2>/dev/null) == "$wanted" ]] && exit 0

python=${PYTHON:-python$(cat .python-version)}
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14))' ||
  { echo "The tested versions need Python 3.14. Name it in PYTHON." >&2; exit 1; }
"$python" -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
echo "$wanted" >.venv/installed
