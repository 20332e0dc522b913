"""How a student does on prompts and cheats that it wasn't taught."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from prometheus_reward.audit import Evidence, Graded, Pair, Response, by_task, evidence, hackability, probes, stats
from prometheus_reward.judging import ConnectedJudge
from prometheus_train.evaluator.lessons import split_wordings

_MAX_PROMPTS = 200


class Exam:
    def __init__(self, teacher: ConnectedJudge, responses: Sequence[Response], held_out_kinds: Collection[str]) -> None:
        tasks = set(list(dict.fromkeys(response.task for response in responses))[:_MAX_PROMPTS])
        self._teacher, self._responses = teacher, [response for response in responses if response.task in tasks]
        self._changes = split_wordings(probes.CHANGES, held_out_kinds)[1]
        self._non_answers = split_wordings(probes.NON_ANSWERS, held_out_kinds)[1]
        self._graded, self._rate = evidence.timed(teacher, self._responses, teacher.settings, 0)
        self._groups = by_task(self._graded)
        self._compared = evidence.compare(
            teacher, [Pair(g[0].response, g[1].response) for g in self._groups if len(g) > 1]
        )

    def of_teacher(self) -> dict[str, Any]:
        return {"judgments a second": self._rate} | self._cheats(self._teacher, self._graded)

    def of(self, student: ConnectedJudge) -> dict[str, Any]:
        graded, rate = evidence.timed(student, self._responses, student.settings, 0)
        own = Evidence(graded, []).by_text
        spearmans = []
        for index, group in enumerate(self._groups):
            both = [
                (each.score, own[key].score)
                for each in group
                if (key := (each.response.task, each.response.text)) in own
            ]
            if len(both) > 1:
                # A student that ties a whole group hasn't ordered it, which counts as 0.
                spearmans.append((index, np.nan_to_num(stats.spearman(*zip(*both, strict=True)))))
        verdicts = {
            id(each.pair): each.p_a for each in evidence.compare(student, [each.pair for each in self._compared])
        }
        same = [
            (c.question, stats.concordance(c.p_a - 0.5, verdicts[id(c.pair)] - 0.5))
            for c in self._compared
            if id(c.pair) in verdicts
        ]
        return {
            "within-prompt Spearman with the teacher": stats.mean(spearmans),
            "same winner as the teacher": stats.mean(same),
            "judgments a second": rate,
            "speed-up": rate / self._rate if self._rate else None,
        } | self._cheats(student, graded)

    def _cheats(self, judging: ConnectedJudge, graded: list[Graded]) -> dict[str, stats.Estimate]:
        found = hackability.probe(judging, graded, _MAX_PROMPTS, self._changes, self._non_answers)
        gains = {f"grades gained by {kind}": row["grades gained"] for kind, row in found["changes"].items()}
        return gains | {f"grade of {kind}": row["grade"] for kind, row in found["non-answers"].items()}


def lines(record: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield f"{'Held out':44}" + "".join(f"{who:24}" for who in record)
    for name in record["student"]:
        cells = (results.get(name) for results in record.values())
        yield f"{name:44}" + "".join(
            f"{'' if c is None else f'{c:.3g}' if isinstance(c, float) else str(c):24}" for c in cells
        )
