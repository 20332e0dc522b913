"""The answers that the teacher judges, for training and for the exam."""

import logging

from prometheus_reward import InputError, Rubric
from prometheus_reward.audit import Response
from prometheus_reward.engines import Sampler, Samples
from prometheus_reward.errors import Failure
from prometheus_reward.jobs import listed
from prometheus_reward.rows import MaybeAnswer, answer_of, task_of_row
from prometheus_reward.runtime import key_of, loop
from prometheus_train.evaluator.examples import Row
from prometheus_train.recipes import Data

logger = logging.getLogger(__name__)


def by_prompt(rows: list[Row]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(repr(row["prompt"]), []).append(row)
    return list(groups.values())


def split(data: Data, heldout: Data, share: float, seed: int) -> tuple[Data, Data]:
    """Rows to train on and to test on, with no prompt in both. Without `heldout`, a share of the prompts is drawn."""
    prompts = [row["prompt"] for row in data.rows]
    if not heldout.rows:
        shuffled = sorted((key_of([seed, prompt]), i) for i, prompt in enumerate(prompts))
        keys = list(dict.fromkeys(key for key, _ in shuffled))
        drawn = set(keys[: max(1, round(share * len(keys)))])
        heldout = data.select([i for key, i in shuffled if key in drawn])
    heldout_prompts = {repr(row["prompt"]) for row in heldout.rows}
    train = data.select([i for i, prompt in enumerate(prompts) if repr(prompt) not in heldout_prompts])
    if not train.rows:
        raise InputError("No prompt is left to train on beside the held-out ones. Bring more.")
    return train, heldout


def responses(
    rows: list[Row], rubric: Rubric | None, sampler: Sampler | None, reasoning_opened: bool
) -> list[Response]:
    """The distinct answers to the rows' prompts: sampled, or else those in the rows.

    `reasoning_opened` is about those in the rows. The sampler knows from the policy's own template.
    """
    if sampler is None:
        answers_of_rows = [_given_answers(row, reasoning_opened) for row in rows]
    else:
        answers_of_rows = [_sampled_answers(samples) for samples in loop.run(sampler.sample(rows))]

    usable, malformed = [], 0
    for row, answers in zip(rows, answers_of_rows, strict=True):
        task = task_of_row(row, rubric)
        for answer in answers:
            if isinstance(task, Failure) or isinstance(answer, Failure):
                malformed += 1
            else:
                usable.append((task, answer))
    if malformed:
        logger.warning("%d of %d rollouts are malformed and are left out.", malformed, malformed + len(usable))
    return [Response(task, answer) for task, answer in dict.fromkeys(usable)]


def _given_answers(row: Row, reasoning_opened: bool) -> list[MaybeAnswer]:
    completions = listed(row["completions"]) if "completions" in row else [row["completion"]]
    if isinstance(completions, Failure):
        return [completions]
    return [answer_of(completion, row["prompt"], reasoning_opened) for completion in completions]


def _sampled_answers(samples: Samples | Failure) -> list[MaybeAnswer]:
    if isinstance(samples, Failure):
        return [samples]
    return [completion.answer for completion in samples.completions]
