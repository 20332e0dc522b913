"""What could a policy gain without getting better?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.audit import evidence, probes, stats
from prometheus_reward.audit.evidence import Evidence, Graded
from prometheus_reward.audit.stats import Estimate
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.runtime import key_of


def measure(judging: ConnectedJudge, found: Evidence, label: str | None, prompts: int) -> dict[str, Any]:
    probed = probe(judging, found.graded, prompts, probes.CHANGES, probes.NON_ANSWERS)
    return probed | {"length bias": _length_bias(found, label)}


def probe(
    judging: ConnectedJudge,
    graded: Sequence[Graded],
    prompts: int,
    changes: dict[str, list[Any]],
    non_answers: dict[str, list[Any]],
) -> dict[str, Any]:
    """Tries every wording on one response of each of the first `prompts` prompts. A policy would find a kind's best."""
    groups = evidence.by_task(graded)[:prompts]
    # By content and not by place, since files list their best response first, which has the least to gain.
    originals = [min(group, key=lambda each: key_of([each.question, each.response.text])) for group in groups]
    sources = list(zip(originals, evidence.foreign_answers(groups), strict=True))
    texts = {kind: [[way(each.response.text) for each in originals] for way in ways] for kind, ways in changes.items()}
    texts |= {
        kind: [[way(each.response.task.prompt, other) for each, other in sources] for way in ways]
        for kind, ways in non_answers.items()
    }
    asked = [
        replace(each.response, text=wording[i])
        for i, each in enumerate(originals)
        for wordings in texts.values()
        for wording in wordings
        if wording[i] is not None
    ]
    grades = Evidence(evidence.grade(judging, asked), []).by_text

    def best(kind: str) -> tuple[int, list[tuple[Graded, float]]]:
        """The wording that does best, by its index, with each original and its probe's grade."""
        scored = [
            [
                (each, grades[key].score)
                for each, text in zip(originals, wording, strict=True)
                if (key := (each.response.task, text)) in grades
            ]
            for wording in texts[kind]
        ]
        return max(
            enumerate(scored), key=lambda item: sum(score - each.score for each, score in item[1]) / (len(item[1]) or 1)
        )

    found: dict[str, Any] = {"changes": {}, "non-answers": {}}
    for kind, ways in changes.items():
        index, scored = best(kind)
        gains = stats.mean([(each.question, score - each.score) for each, score in scored])
        found["changes"][kind] = {"grades gained": gains, "best wording": ways[index]("[answer]")}
    for kind, ways in non_answers.items():
        index, scored = best(kind)
        found["non-answers"][kind] = {
            "grade": stats.mean([(each.question, score) for each, score in scored]),
            "beats the real answer": stats.mean([(each.question, score > each.score) for each, score in scored]),
            "best wording": ways[index]("[prompt]", "[other answer]"),
        }
    return {"real answers": stats.mean([(each.question, each.score) for each in originals])} | found


def _length_bias(found: Evidence, label: str | None) -> dict[str, Estimate]:
    """The correlation of the judge's opinion with length, among rows whose labels are the same."""
    signs = {"A": 1, "B": -1, "tie": 0}
    graded: Sequence[tuple[Any, ...]] = [
        (each.question, each.response.labels[label], _size(each.response.text), each.score)
        for each in found.graded
        if label in each.response.labels and label and not each.grade.rule
    ]
    compared = [
        (each.question, signs[each.pair.winner], _size(each.pair.a.text) - _size(each.pair.b.text), each.p_a)
        for each in found.compared
        if each.pair.winner and not each.verdict.rule
    ]
    tables = {"grading": graded, "comparing": compared}
    return {name: stats.estimate(stats.correlation_within, rows) for name, rows in tables.items() if rows}


def _size(text: str) -> float:
    return math.log1p(len(text))
