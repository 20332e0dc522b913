"""Checks before the first step, so that a slip costs seconds and not a day of wrong rewards."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from trl import GRPOConfig, RLOOConfig

from prometheus_reward import AsyncJudgeReward, InputError
from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.rewards import GROUP_OF_ONE, BaseJudgeReward
from prometheus_reward.rows import RUBRIC_COLUMNS, Task, answer_of, task_of_row
from prometheus_reward.runtime import Ranks, loop
from prometheus_train.ppo.config import PPOConfig

logger = logging.getLogger(__name__)

_ROWS_CHECKED = 2000
_MAX_BAD_SHARE = 0.1


def check_reward(reward: BaseJudgeReward, dataset: Any, args: Any) -> None:
    """Check the columns, the rubric, the length budget and the judge. All ranks pass or fail together."""
    if reward.needs_groups and args.num_generations == 1:
        raise InputError(GROUP_OF_ONE)
    judge = reward.judge
    if args.world_size > 1 and isinstance(reward, AsyncJudgeReward):
        raise InputError("On several ranks use `JudgeReward`, which can stop them all together if the judge fails.")
    if args.world_size > 1 and judge.url and args.ddp_timeout <= (patience := judge.deadline + 2 * judge.timeout):
        raise InputError(
            f"The ranks would time out while one waits for the judge. Set `ddp_timeout` above {patience:g}."
        )
    if isinstance(args, RLOOConfig) and args.beta and not reward.failure_penalty:
        raise InputError(
            "RLOO takes the KL from the reward, so an empty completion, which has none, could beat an honest one. "
            "Set `beta` to 0, or `failure_penalty` to more than beta times the largest KL that you expect."
        )
    if isinstance(args, GRPOConfig) and not isinstance(args, PPOConfig) and args.scale_rewards == "group":
        logger.warning("scale_rewards='group' blows a judge's noise up into preferences. Use 'batch'.")
    rows = _spread(dataset)
    for name in filter(None, ["prompt", reward.baseline_column]):
        if name not in rows[0]:
            raise InputError(f"The dataset has no column {name!r}. Its columns are: {', '.join(rows[0])}.")
    Ranks().gather_from(lambda: _check_judge(reward, rows, args.max_completion_length or 0))


def _spread(dataset: Any) -> list[Mapping[str, Any]]:
    """Rows from all over the dataset, or the first of a stream."""
    if hasattr(dataset, "select"):
        dataset = dataset.select(range(0, len(dataset), len(dataset) // _ROWS_CHECKED + 1))
    return list(itertools.islice(dataset, _ROWS_CHECKED))


def _check_judge(reward: BaseJudgeReward, rows: list[Mapping[str, Any]], completion_tokens: int) -> None:
    judging = connect(reward.judge)
    troubles = [next(_troubles(reward, judging, row, completion_tokens), None) for row in rows]
    if causes := Counter(filter(None, troubles)):
        message = (
            f"{causes.total()} of the {len(rows)} rows checked can't be judged in full: {causes.most_common(1)[0][0]}."
        )
        if causes.total() > _MAX_BAD_SHARE * len(rows):
            raise InputError(message)
        logger.warning(message)

    task, answers = (
        task_of_row(rows[troubles.index(None)], reward.weighted_rubrics.rubrics[0]),
        ("I don't know.", "Let me help."),
    )
    trial: Any = (
        judging.grade([(task, answers[0])]) if reward.method == "absolute" else judging.compare([(task, *answers)])
    )
    [result] = loop.run(trial)
    if result.error:
        raise InputError(f"The judge fails on a first row: {result.error}. Is {judging.engine.model} a chat model?")
    own_rubrics = reward.weighted_rubrics.rubrics == (None,) and any(name in rows[0] for name in RUBRIC_COLUMNS)
    rubrics = (
        "each row's own"
        if own_rubrics
        else "; ".join(r.criteria if r else "helpfulness" for r in reward.weighted_rubrics.rubrics)
    )
    logger.info(
        "Judge: %s, %s. Label mass %.2f. Rubric: %s", judging.engine.model, judging.settings, result.label_mass, rubrics
    )


def _troubles(reward: BaseJudgeReward, judging: ConnectedJudge, row: Mapping[str, Any], needed: int) -> Iterator[str]:
    reader = judging.grader if reward.method == "absolute" else judging.comparer
    for rubric in reward.weighted_rubrics.rubrics:
        task = task_of_row(row, rubric)
        room = reader.room_for_answer(task) if isinstance(task, Task) else task
        if isinstance(room, Failure):
            yield room.message
        elif room < needed:
            yield (
                f"the judge's budget of {judging.settings.max_length} tokens has no room for a completion of {needed}, "
                "which would get the lowest reward; raise the judge's max_length or lower max_completion_length"
            )
        elif reward.baseline_column:
            [failures] = judging.unfit_to_compare([(task, [answer_of(row[reward.baseline_column])])])
            yield from (f"unusable baseline: {failure}" for failure in failures.values())
