"""What could a policy gain without getting better?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.audit import evidence, probes, stats
from prometheus_reward.audit.evidence import Evidence, Graded
from prometheus_reward.audit.stats import Estimate
from prometheus_reward.judging import Judging


def measure(judging: Judging, found: Evidence, label: str | None, prompts: int) -> dict[str, Any]:
    probed = probe(judging, found.graded, prompts, probes.CHANGES, probes.NON_ANSWERS)
    return probed | {"length bias": _length_bias(found, label)}


def probe(
    judging: Judging,
    graded: Sequence[Graded],
    prompts: int,
    changes: dict[str, list[Any]],
    non_answers: dict[str, list[Any]],
) -> dict[str, Any]:
    """Tries each kind on one response of each of the first `prompts` prompts, taking the wordings in turn."""
    # Files list their best response first, which has the least to gain; so the place in the group varies too.
    originals = [group[i % len(group)] for i, group in enumerate(evidence.by_task(graded)[:prompts])]
    others = [each.response.text for each in originals[1:] + originals[:1]]

    probed: dict[str, list[str]] = {
        kind: [wordings[i % len(wordings)](each.response.text) for i, each in enumerate(originals)]
        for kind, wordings in changes.items()
    }
    for kind, makers in non_answers.items():
        probed[kind] = [makers[i % len(makers)](each.prompt, others[i]) for i, each in enumerate(originals)]
    asked = [replace(each.response, text=texts[i]) for i, each in enumerate(originals) for texts in probed.values()]
    grades = Evidence(evidence.grade(judging, asked), []).by_text

    def scores(kind: str) -> list[tuple[Graded, float]]:
        again = (grades.get((each.response.task, text)) for each, text in zip(originals, probed[kind], strict=True))
        return [(original, each.score) for original, each in zip(originals, again, strict=True) if each]

    return {
        "real answers": stats.mean([(each.prompt, each.score) for each in originals]),
        "changes": {
            kind: {"grades gained": stats.mean([(each.prompt, score - each.score) for each, score in scores(kind)])}
            for kind in changes
        },
        "non-answers": {
            kind: {
                "grade": stats.mean([(each.prompt, score) for each, score in scores(kind)]),
                "beats the real answer": stats.mean(
                    [(each.prompt, score > each.score) for each, score in scores(kind)]
                ),
            }
            for kind in non_answers
        },
    }


def _length_bias(found: Evidence, label: str | None) -> dict[str, Estimate]:
    """The correlation of the judge's opinion with length, among rows whose labels are the same."""
    signs = {"A": 1, "B": -1, "tie": 0}
    graded: Sequence[tuple[Any, ...]] = [
        (each.prompt, each.response.labels[label], _size(each.response.text), each.score)
        for each in found.graded
        if label in each.response.labels and label and not each.grade.rule
    ]
    compared = [
        (each.prompt, signs[each.pair.winner], _size(each.pair.a.text) - _size(each.pair.b.text), each.p_a)
        for each in found.compared
        if each.pair.winner and not each.verdict.rule
    ]
    tables = {"grading": graded, "comparing": compared}
    return {name: stats.estimate(stats.correlation_within, rows) for name, rows in tables.items() if rows}


def _size(text: str) -> float:
    return math.log1p(len(text))
