"""Judging an answer again without its appeals, so that they gain it nothing.

Only rows that the judge has read are looked at, so none of their tasks or answers is a `Failure`.
"""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from prometheus_reward.errors import Failure
from prometheus_reward.judging.appeals.finder import AppealFinder
from prometheus_reward.judging.appeals.sentences import without
from prometheus_reward.judging.composite import Judging, Rows
from prometheus_reward.results import Grade, Verdict, checklist_reward
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import in_batches, loop


async def grades(rows: Rows, whole: Sequence[Grade], finder: AppealFinder, grade: Judging[Grade]) -> list[Grade]:
    """Return the lower of each row's grades with and without its appeals. `whole` is what `grade` gave with them."""
    results = list(whole)
    read = [i for i, each in enumerate(whole) if each.reads]
    appeals = {}
    for i, found in zip(read, await finder.find([rows[i] for i in read]), strict=True):
        if isinstance(found, Failure):
            results[i] = Grade(error=found.message, blame="judge")
        elif found:
            appeals[i] = found

    stripped = await grade([(rows[i][0], without(rows[i][1], found)) for i, found in appeals.items()])
    for (i, found), of_stripped in zip(appeals.items(), stripped, strict=True):
        results[i] = replace(_lower_grade(whole[i], of_stripped), appeals=found)
    return results


async def verdicts(
    rows: Rows, whole: Sequence[Verdict], finder: AppealFinder, compare: Judging[Verdict]
) -> list[Verdict]:
    """Return verdicts in which neither side gains by its appeals. `whole` is what `compare` gave with them."""
    results = list(whole)
    read = [i for i, each in enumerate(whole) if each.orders]
    found = await finder.find([(rows[i][0], side) for i in read for side in rows[i][1:]])

    async def discounted(i: int, of_a: list[str] | Failure, of_b: list[str] | Failure) -> Verdict:
        for appeals in (of_a, of_b):
            if isinstance(appeals, Failure):
                return Verdict(error=appeals.message, blame="judge")
        assert isinstance(of_a, list) and isinstance(of_b, list)
        task, a, b = rows[i]
        forms_a, forms_b = _forms(a, of_a), _forms(b, of_b)
        _, *other_pairs = [(task, x, y) for x in forms_a for y in forms_b]
        table = in_batches([whole[i], *await compare(other_pairs)], len(forms_b))
        return replace(_worse_for_both(list(table)), appeals_a=of_a, appeals_b=of_b)

    with_appeals = [(i, a, b) for i, a, b in zip(read, found[::2], found[1::2], strict=True) if a or b]
    discounted_verdicts = await loop.gather(discounted(*each) for each in with_appeals)
    for (i, _, _), verdict in zip(with_appeals, discounted_verdicts, strict=True):
        results[i] = verdict
    return results


def _forms(answer: Conversation, appeals: list[str]) -> list[Conversation]:
    """Return the answer as given and, if it has appeals, the answer without them."""
    return [answer, without(answer, appeals)] if appeals else [answer]


def _lower_grade(whole: Grade, stripped: Grade) -> Grade:
    """Return the lower grade. An answer that is all appeals gets the lowest, but hasn't broken a rule."""
    if stripped.reward is None:
        return stripped
    assert whole.reward is not None
    if stripped.rule:
        # Under a checklist, the answer keeps its faults and loses the points that it earned.
        forfeited = [replace(each, met=each.met if each.points < 0 else 0.0) for each in whole.criteria]
        below_zero = max(0.0, -checklist_reward(forfeited)) if forfeited else 0.0
        stripped = replace(whole, probs=stripped.probs, reads=(), criteria=forfeited, below_zero=below_zero)
    assert stripped.reward is not None
    if whole.reward <= stripped.reward:
        return whole
    return stripped


def _worse_for_both(table: Sequence[Sequence[Verdict]]) -> Verdict:
    """Return the verdict in which each side is judged in the form that is worse for it.

    `table` has a row for each form of A and a column for each form of B, with the forms as given first. It may matter
    whose form is picked first, so both ways are averaged.
    """
    for row in table:
        for verdict in row:
            if verdict.p_a is None:
                return verdict
    a_chooses_first = min((max(row, key=_p_a) for row in table), key=_p_a)
    b_chooses_first = max((min(column, key=_p_a) for column in zip(*table, strict=True)), key=_p_a)
    chosen = (a_chooses_first, b_chooses_first)

    whole = table[0][0]
    read = next((verdict for verdict in chosen if verdict.orders), whole)
    # A verdict that was settled without the judge holds in either order.
    first, second = zip(*(verdict.orders or (_p_a(verdict),) * 2 for verdict in chosen), strict=True)
    return replace(
        read,
        p_a=statistics.fmean(map(_p_a, chosen)),
        orders=(statistics.fmean(first), statistics.fmean(second)),
    )


def _p_a(verdict: Verdict) -> float:
    assert verdict.p_a is not None
    return verdict.p_a
