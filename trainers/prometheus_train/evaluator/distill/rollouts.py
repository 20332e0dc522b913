"""The answers that the teacher judges, for training and for the exam."""

import logging
from collections.abc import Sequence

from prometheus_reward import InputError, Rubric
from prometheus_reward.audit import Response
from prometheus_reward.engines import Sampler
from prometheus_reward.errors import Failure
from prometheus_reward.jobs import listed
from prometheus_reward.rows import answer_of, task_of_row
from prometheus_reward.runtime import key_of, loop
from prometheus_train.evaluator.examples import Row

logger = logging.getLogger(__name__)


def by_prompt(rows: list[Row]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(repr(row["prompt"]), []).append(row)
    return list(groups.values())


def split(rows: list[Row], heldout: list[Row], share: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Rows to train on and to test on, with no prompt in both. Without `heldout`, a share of the prompts is drawn."""
    if not heldout:
        shuffled = sorted(by_prompt(rows), key=lambda group: key_of([seed, group[0]["prompt"]]))
        count = max(1, round(share * len(shuffled)))
        heldout = [row for group in shuffled[:count] for row in group]
    heldout_prompts = {repr(row["prompt"]) for row in heldout}
    train = [row for row in rows if repr(row["prompt"]) not in heldout_prompts]
    if not train:
        raise InputError("No prompt is left to train on beside the held-out ones. Bring more.")
    return train, heldout


def responses(rows: list[Row], rubric: Rubric | None, sampler: Sampler | None) -> list[Response]:
    """The distinct answers to the rows' prompts: sampled, or else those in the rows."""
    usable, malformed = [], 0
    for row, completions in zip(rows, _completions(rows, sampler), strict=True):
        if isinstance(completions, Failure):
            malformed += 1
            continue
        task = task_of_row(row, rubric)
        for answer in map(answer_of, completions):
            if isinstance(task, Failure) or isinstance(answer, Failure):
                malformed += 1
            else:
                usable.append((task, answer))
    if malformed:
        logger.warning("%d of %d rollouts are malformed and are left out.", malformed, malformed + len(usable))
    return [Response(task, answer) for task, answer in dict.fromkeys(usable)]


def _completions(rows: list[Row], sampler: Sampler | None) -> list[Sequence[object] | Failure]:
    if sampler is None:
        return [listed(row["completions"]) if "completions" in row else [row["completion"]] for row in rows]
    sampled = loop.run(sampler.sample([row["prompt"] for row in rows]))
    return [each if isinstance(each, Failure) else each.texts for each in sampled]
