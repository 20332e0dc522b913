"""Checks a gain with a judge that took no part in it.

python scripts/second_opinion.py JUDGE RUBRIC FILE [DTYPE]

FILE is a run's heldout.json (before against after), or the output of best-of-n (a random pick against the best).
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from prometheus_reward import Judge


def main(model: str, rubric: str, file: str, dtype: str | None = None) -> None:
    judge, text = Judge(model, feedbacks=0, layout="response-last", dtype=dtype), Path(file).read_text()

    def mean_grade(rows: list[tuple[Any, Any]]) -> float:
        grades = judge.grade([prompt for prompt, _ in rows], [completion for _, completion in rows], rubric)
        return statistics.fmean(grade.score for grade in grades if grade.score is not None)

    if file.endswith(".jsonl"):
        rows = list(map(json.loads, text.splitlines()))
        print(f"random pick {mean_grade([(row['prompt'], each) for row in rows for each in row['completions']]):.2f}")
        print(f"best        {mean_grade([(row['prompt'], row['completion']) for row in rows]):.2f}")
    else:
        for side in ("before", "after"):
            print(f"{side:6} {mean_grade([(row['prompt'], row[side]) for row in json.loads(text)['rows']]):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
