"""The answers that the teacher judges, for training and for the exam."""

import logging

from prometheus_reward import InputError
from prometheus_reward.audit import Response
from prometheus_reward.engines import Sampler, Samples
from prometheus_reward.errors import Failure
from prometheus_reward.jobs import listed
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.rows import AnyRubric, MaybeAnswer, MaybeTask, answer_of, task_of_row
from prometheus_reward.runtime import Ranks, key_of, loop
from prometheus_train.judge_training.feedback_collection import Row
from prometheus_train.recipes import RecipeData, failures

logger = logging.getLogger(__name__)

Rollout = tuple[MaybeTask, MaybeAnswer]


def by_prompt(rows: list[Row]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(repr(row["prompt"]), []).append(row)
    return list(groups.values())


def split(data: RecipeData, heldout: RecipeData, share: float, seed: int) -> tuple[RecipeData, RecipeData]:
    """Return rows to train and to test on, with no prompt in both. Without `heldout`, draw `share` of the prompts."""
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


def of_rows(
    rows: list[Row], rubric: AnyRubric | None, sampler: Sampler | None, reasoning_opened: bool
) -> list[Rollout]:
    """Return the answers to the rows' prompts: sampled if there is a sampler, or else those in the rows.

    `reasoning_opened` applies only to answers in the rows. The sampler reads it from the policy's own template.
    """
    if sampler is None:
        answers_of_rows = [_given_answers(row, reasoning_opened) for row in rows]
    else:
        answers_of_rows = [_sampled_answers(each, sampler.sampling.n) for each in loop.run(sampler.sample(rows))]
    tasks = [task_of_row(row, rubric) for row in rows]
    return [(task, answer) for task, answers in zip(tasks, answers_of_rows, strict=True) for answer in answers]


def responses(rollouts: list[Rollout]) -> list[Response]:
    """Return the distinct rollouts that have a valid task and answer."""
    return [
        Response(task, answer)
        for task, answer in dict.fromkeys(rollouts)
        if not isinstance(task, Failure) and not isinstance(answer, Failure)
    ]


def check_teachable(teacher: ConnectedJudge, own: list[Rollout], name: str, max_failure_rate: float) -> None:
    """Stop if too many of all ranks' rollouts are malformed, break a rule or can't be judged. Every rank must call it.

    The teacher stores these grades, so the lessons don't pay for them again.
    """
    causes = Ranks().gather_from(lambda: [grade.error or grade.rule for grade in loop.run(teacher.grade(own))])
    errors = [cause for cause in causes if cause]
    failures.stop_if_too_many(errors, len(causes), name, max_failure_rate)
    if errors:
        logger.warning("%d of %d %s failed and are left out. The first: %s", len(errors), len(causes), name, errors[0])


def _given_answers(row: Row, reasoning_opened: bool) -> list[MaybeAnswer]:
    completions = listed(row["completions"]) if "completions" in row else [row["completion"]]
    if isinstance(completions, Failure):
        return [completions]
    return [answer_of(completion, row["prompt"], reasoning_opened) for completion in completions]


def _sampled_answers(samples: Samples | Failure, count: int) -> list[MaybeAnswer]:
    if isinstance(samples, Failure):
        return [samples for _ in range(count)]
    return [completion.answer for completion in samples.completions]
