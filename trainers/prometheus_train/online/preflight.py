"""Checks before the first step, so that a slip costs seconds and not a day of wrong rewards."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

from prometheus_reward import AsyncJudgeReward, Grade, InputError, Verdict
from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.rewards import GROUP_OF_ONE, BaseJudgeReward
from prometheus_reward.rows import (
    Conversation,
    baseline_of,
    checked,
    read_prompt,
)
from prometheus_reward.runtime import Ranks, loop
from prometheus_train.internals import Row
from prometheus_train.online.rollouts import shown_to_policy

if TYPE_CHECKING:
    from prometheus_train.online.trainer import OnlineTrainer

logger = logging.getLogger(__name__)

_ROWS_CHECKED = 2000
_MAX_BAD_SHARE = 0.1
_PARTS_OF_A_PROMPT = ("system", "system_prompt", "system_message", "instruction", "input", "context", "history")


def check(trainer: "OnlineTrainer") -> None:
    """Check the datasets, and each judge reward that isn't hidden inside a wrapper. Every rank must call it."""
    args = trainer.args
    if isinstance(trainer.train_dataset, Sized):
        check_enough_prompts(len(trainer.train_dataset), args)
    rows = _sample_of(trainer.train_dataset)
    eval_rows = _samples_of_eval(trainer.eval_dataset) if will_evaluate(args) else {}
    _warn_of_unseen_columns([*rows, *itertools.chain(*eval_rows.values())])

    def with_tools_shown(rows: list[Row]) -> list[Row]:
        return [{**row, "tools": shown_to_policy(trainer, row).tools} for row in rows]

    rows, eval_rows = with_tools_shown(rows), {name: with_tools_shown(each) for name, each in eval_rows.items()}
    for reward in trainer.reward_funcs:
        if isinstance(reward, BaseJudgeReward):
            trainer.check_algorithm(reward)
            _check_reward(reward, rows, eval_rows, args)
    if trainer.prefetcher.is_on:
        _check_prefetching(trainer)


def _check_prefetching(trainer: "OnlineTrainer") -> None:
    if trainer.environment_factories:
        raise InputError(
            "The next rollout would reset the environments before the last is scored. Set `rollouts_ahead` to 0."
        )
    if not trainer.served_rewards:
        logger.warning(
            "`rollouts_ahead` saves no time here. Only a `JudgeReward` with a served judge works while the policy "
            "trains, and only if it is itself in `reward_funcs`."
        )


def _warn_of_unseen_columns(rows: list[Row]) -> None:
    """TRL shows the policy `prompt` and no other text. A column that has been merged into it is fine."""
    unseen = {name for row in rows for name in row if name.lower() in _PARTS_OF_A_PROMPT and _is_unseen(row, name)}
    for name in sorted(unseen):
        logger.warning("Neither the policy nor the judge sees the column %r. If they should, put it in `prompt`.", name)


def _is_unseen(row: Row, column: str) -> bool:
    prompt = checked("prompt", read_prompt, row.get("prompt"))
    if not row[column] or isinstance(prompt, Failure):
        return False
    return not all(text.strip() in prompt.text for text in _texts_in(row[column]))


def _texts_in(cell: Any) -> list[str]:
    """Of text, of messages, or of a history's pairs of turns."""
    if isinstance(cell, list):
        return [text for each in cell for text in _texts_in(each)]
    if isinstance(cell, Mapping):
        return _texts_in(cell.get("content") or cell.get("value") or str(cell))
    return [str(cell)]


def _check_reward(reward: BaseJudgeReward, rows: list[Row], eval_rows: dict[str, list[Row]], args: Any) -> None:
    """Check the columns, the rubric, the length budget and the judge. All ranks pass or fail together."""
    if reward.needs_groups:
        check_group_sizes(args)
    if args.world_size > 1:
        _check_for_several_ranks(reward, args.ddp_timeout)
    Ranks().gather_from(lambda: _check_judge(reward, rows, eval_rows, args.max_completion_length or 0))


def will_evaluate(args: Any) -> bool:
    return args.eval_strategy != "no" or args.eval_on_start


def check_enough_prompts(count: int, args: Any) -> None:
    """TRL leaves out a rollout that it can't fill, so it would train on nothing."""
    needed = args.generation_batch_size // args.num_generations
    if count < needed:
        raise InputError(f"A rollout takes {needed} prompts, but the dataset has {count}. Use a smaller batch.")


def check_group_sizes(args: Any) -> None:
    """For a reward that compares the completions of a group."""
    if args.num_generations == 1:
        raise InputError(GROUP_OF_ONE)
    if args.num_generations_eval == 1 and will_evaluate(args):
        raise InputError(
            "A pairwise reward needs something to compare with, but in evaluation a prompt has only one completion. "
            "Set num_generations_eval to 2 or more, or name a `baseline_column`."
        )


def _check_for_several_ranks(reward: BaseJudgeReward, ddp_timeout: float) -> None:
    if isinstance(reward, AsyncJudgeReward):
        raise InputError("On several ranks use `JudgeReward`, which can stop them all together if the judge fails.")
    longest_wait = reward.judge.deadline + 2 * reward.judge.timeout
    if reward.judge.url and ddp_timeout <= longest_wait:
        raise InputError(
            f"The ranks would time out while one waits for the judge. Set `ddp_timeout` above {longest_wait:g}."
        )


def _sample_of(dataset: Any) -> list[Row]:
    """Rows from all over the dataset, or the first of a stream."""
    if hasattr(dataset, "select"):
        stride = len(dataset) // _ROWS_CHECKED + 1
        dataset = dataset.select(range(0, len(dataset), stride))
    return list(itertools.islice(dataset, _ROWS_CHECKED))


def _samples_of_eval(eval_dataset: Any) -> dict[str, list[Row]]:
    """By the name that messages use. A trainer may have several eval datasets."""
    if isinstance(eval_dataset, dict):
        return {f"the eval dataset {name!r}": _sample_of(dataset) for name, dataset in eval_dataset.items()}
    return {"the eval dataset": _sample_of(eval_dataset)}


def _check_judge(
    reward: BaseJudgeReward, rows: list[Row], eval_rows: dict[str, list[Row]], completion_tokens: int
) -> None:
    judge = connect(reward.judge)
    problems = {}
    for name, its_rows in ({"the dataset": rows} | eval_rows).items():
        _check_columns(name, its_rows, reward)
        problems[name] = [_problem_with(row, reward, judge, completion_tokens) for row in its_rows]
        _report_problems(name, problems[name])

    first_good_row = rows[problems["the dataset"].index(None)]
    trial = _trial_judgment(first_good_row, reward, judge)
    if trial.error:
        raise InputError(f"The judge fails on a first row: {trial.error}. Is {judge.model} a chat model?")
    logger.info("Judge: %s, %s. Label mass %.2f.", judge.model, judge.settings, trial.label_mass)


def _check_columns(dataset: str, rows: list[Row], reward: BaseJudgeReward) -> None:
    for column in ("prompt", reward.baseline_column):
        if column and rows and column not in rows[0]:
            raise InputError(f"There is no column {column!r} in {dataset}. Its columns are: {', '.join(rows[0])}.")


def _problem_with(row: Row, reward: BaseJudgeReward, judge: ConnectedJudge, completion_tokens: int) -> str | None:
    """Why some completions for this row could not be judged, if that is so."""
    task = reward.task_of(row)
    if failure := judge.task_failure(task, reward.method, completion_tokens):
        return failure.message
    if reward.baseline_column:
        baseline = baseline_of(row[reward.baseline_column], row["prompt"], reward.judge.reasoning_opened)
        [failures] = judge.unfit_to_compare([(task, [baseline])])
        if failures:
            return f"unusable baseline: {failures[0]}"
    return None


def _report_problems(dataset: str, problems: list[str | None]) -> None:
    """A few rows with a problem are worth a warning. Many stop the run."""
    counts = Counter(problem for problem in problems if problem)
    if not counts:
        return
    [(commonest, _)] = counts.most_common(1)
    message = (
        f"In {dataset}, {counts.total()} of the {len(problems)} rows checked can't be judged in full: {commonest}."
    )
    if counts.total() > _MAX_BAD_SHARE * len(problems):
        raise InputError(message)
    logger.warning(message)


def _trial_judgment(row: Row, reward: BaseJudgeReward, judge: ConnectedJudge) -> Grade | Verdict:
    task = reward.task_of(row)
    answer, other = Conversation.assistant("I don't know."), Conversation.assistant("Let me help.")
    if reward.method == "absolute":
        return loop.run(judge.grade([(task, answer)]))[0]
    return loop.run(judge.compare([(task, answer, other)]))[0]
