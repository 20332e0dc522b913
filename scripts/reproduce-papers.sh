#!/usr/bin/env bash
# The papers' tables of agreement and consistency, from their benchmark files.
#
#   scripts/reproduce-papers.sh DATA_FOLDER [AUDIT FLAG...]
#
# DATA_FOLDER is eval/benchmark/data of github.com/prometheus-eval/prometheus-eval. Reports go to runs/papers, or OUT.
set -euo pipefail
[[ -d ${1:-} ]] || { sed -n '2,6s/^# \{0,1\}//p' "$0" >&2; exit 2; }
data=$1 out=${OUT:-runs/papers}
shift
[[ -n ${VIRTUAL_ENV:-} ]] || PATH=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin:$PATH

for file in "$data"/*.json; do
  prometheus-reward audit "$file" -o "$out/$(basename "$file" .json)" --check agreement --check consistency "$@" ||
    echo "No report for $file." >&2
done
python - "$out" <<'PYTHON'
import json, pathlib, sys

for path in sorted(pathlib.Path(sys.argv[1]).glob("*/report.json")):
    agreement = json.loads(path.read_bytes())["agreement"]
    for label, result in [*agreement["grades"].items(), ("accuracy", agreement["pairs"])]:
        for reading, figures in result.get("readings", {}).items():
            cells = (f"{name} {'undefined' if f['value'] is None else format(f['value'], '.3f')}" for name, f in figures.items())
            print(f"{path.parent.name:32} {label:12} {reading:38}", *cells, sep="  ")
PYTHON
