"""The commands that judge a table's rows."""

from typing import Annotated, Literal

from typer import Option

from prometheus_reward.cli.flags import FileFlags, JudgeFlags, PolicyFlags, with_flag_groups
from prometheus_reward.jobs import BestOfN, Compare, Files, Operation, Pairs, Score, run_job
from prometheus_reward.judging import DEFAULT_MIN_GAP, Method

MethodOption = Annotated[Method, Option(help="Grade each candidate, or compare them.")]


@with_flag_groups
def score(files: FileFlags, judge: JudgeFlags) -> None:
    """Grade each row's completion from 1 to 5.

    Reads prompt and completion, or a conversation whose last reply is graded. Adds score, reward, probs,
    feedback, rule and error.
    """
    _run(Score(), files, judge)


@with_flag_groups
def compare(files: FileFlags, judge: JudgeFlags) -> None:
    """Say which of two completions is better.

    Reads prompt, completion_a and completion_b. Adds p_a, winner, feedback, rule and error.
    """
    _run(Compare(), files, judge)


@with_flag_groups
def best_of_n(files: FileFlags, judge: JudgeFlags, policy: PolicyFlags, method: MethodOption = "absolute") -> None:
    """Pick each prompt's best completion.

    Reads prompt and completions (a list, or a row for each), or samples them with --policy. Adds completion, best,
    rewards, unread and error.
    """
    _run(BestOfN(method), files, judge, policy)


@with_flag_groups
def pairs(
    files: FileFlags,
    judge: JudgeFlags,
    policy: PolicyFlags,
    method: MethodOption = "absolute",
    all_pairs: Annotated[bool, Option("--all-pairs", help="Every pair, not only the best against the worst.")] = False,
    min_gap: Annotated[float, Option(min=0, max=1, help="The least reward_gap of a pair.")] = DEFAULT_MIN_GAP,
    format_: Annotated[Literal["dpo", "kto"], Option("--format", help="kto writes completion and label.")] = "dpo",
) -> None:
    """Make preference pairs for DPO.

    Reads prompt and completions (a list, or a row for each), or samples them with --policy, or relabels chosen and
    rejected. Writes prompt, chosen, rejected and reward_gap.
    """
    _run(Pairs(method, all_pairs, min_gap, format_), files, judge, policy)


def _run(operation: Operation, files: FileFlags, judge: JudgeFlags, policy: PolicyFlags | None = None) -> None:
    options = judge.options()
    run_job(operation, Files(**vars(files)), options, judge.rubric_choice, policy.build(options) if policy else None)
