"""The commands that judge files: `score`, `compare`, `best-of-n`, `pairs`, `audit` and `versus`."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from os.path import expanduser
from typing import Annotated, Literal

from typer import Argument, Option

from prometheus_reward.backends import JudgeOptions
from prometheus_reward.cli.flags import FileFlags, JudgeFlags, PolicyFlags, with_flag_groups
from prometheus_reward.engines import Policy
from prometheus_reward.errors import InputError
from prometheus_reward.jobs import BestOfN, Compare, Files, Operation, Pairs, Score, run_job
from prometheus_reward.judging import DEFAULT_MIN_GAP, MAX_CANDIDATES, Method

MethodOption = Annotated[Method, Option(help="Grade each candidate, or compare them.")]
Check = StrEnum("Check", ["agreement", "consistency", "rubric", "hackability", "speed"])

_SERVER = re.compile(r"https?://|[\w.-]+:\d+(/|#|$)")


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


@dataclass(frozen=True)
class ReportFlags(FileFlags):
    output: Annotated[str, Option("--output", "-o", help="A folder for report.html and report.json.")]


@with_flag_groups
def audit(
    files: ReportFlags,
    judge: JudgeFlags,
    check: Annotated[list[Check] | None, Option(help="Run only this check. Repeatable.")] = None,
    limit: Annotated[int | None, Option(min=1, max=20_000, help="Draw a seeded sample of this many rows.")] = None,
    prompts: Annotated[int, Option(min=1, help="Prompts for the checks that take extra judgments.")] = 50,
) -> None:
    """Measure whether the judge can be trusted as a reward.

    Reads graded, paired or unlabelled rows, or one of the papers' benchmark files. Reports agreement with the labels,
    consistency, whether the judge follows the rubric, what a policy could gain by cheating, and what a faster setting
    costs.
    """
    from prometheus_reward.audit import run_audit

    run_audit(
        Files(**vars(files)),
        judge.options(),
        choice=judge.rubric_choice,
        checks={each.value for each in check or Check},
        limit=limit,
        max_prompts=prompts,
    )


@dataclass(frozen=True)
class SideFlags:
    a: Annotated[str, Argument(metavar="A", help="A file of completions, or with --prompts a model or a vLLM URL.")]
    b: Annotated[str, Argument(metavar="B", help="The same for the other side.")]
    output: Annotated[str, Option("--output", "-o", help="A folder for report.html and report.json.")]
    prompts: Annotated[str | None, Option(help="A file of prompts for A and B to answer.")] = None
    column: Annotated[list[str] | None, Option(help="As prompt=query or category=topic. Repeatable.")] = None
    column_a: Annotated[list[str] | None, Option(help="The same, for the file A alone.")] = None
    column_b: Annotated[list[str] | None, Option(help="The same, for the file B alone.")] = None
    split: Annotated[str | None, Option(help="The datasets' split.")] = None
    subset: Annotated[str | None, Option(help="The hub datasets' subset.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a report that another job wrote.")] = False

    def files(self, source: str, own_columns: list[str] | None = None) -> Files:
        columns = [*(self.column or ()), *(own_columns or ())]
        return Files(source, self.output, columns, self.split, self.subset, self.overwrite)


@dataclass(frozen=True)
class SamplingFlags:
    n: Annotated[int, Option("-n", min=1, max=MAX_CANDIDATES, help="Samples a prompt, from each model.")] = 1
    max_tokens: Annotated[int, Option(min=1, help="The longest sample.")] = PolicyFlags.max_tokens
    temperature: Annotated[float, Option(min=0, help="Both models' temperature.")] = PolicyFlags.temperature
    top_p: Annotated[float, Option(help="Both models' top-p.")] = PolicyFlags.top_p
    chat: Annotated[bool, Option(help="Whether a plain prompt is a user's message, or text to continue.")] = True

    def policy(self, side: str, judge: JudgeOptions) -> Policy:
        if _SERVER.match(side):
            url, _, name = side.partition("#")
            urls = [url]
        else:
            name, urls = expanduser(side), []  # noqa: PTH111 (A hub name isn't a path.)
        policy = PolicyFlags(name or None, urls, self.n, self.max_tokens, self.temperature, self.top_p).build(judge)
        assert policy is not None
        return replace(policy, chat=self.chat)


@with_flag_groups
def versus(sides: SideFlags, sampling: SamplingFlags, judge: JudgeFlags) -> None:
    """Say whether A answers better than B.

    Reads two files of completions and matches them by prompt, or samples two models with --prompts. Reports A's win
    rate with its interval, also at equal length, the mean grades, the split by category, and examples to read.
    """
    _check_sides(sides, sampling)
    from prometheus_reward.versus import versus_files, versus_models

    options = judge.options()
    if sides.prompts is None:
        a, b = sides.files(sides.a, sides.column_a), sides.files(sides.b, sides.column_b)
        versus_files(a, b, options, judge.rubric_choice)
    else:
        first, second = sampling.policy(sides.a, options), sampling.policy(sides.b, options)
        versus_models(first, second, sides.files(sides.prompts), options, judge.rubric_choice)


def _check_sides(sides: SideFlags, sampling: SamplingFlags) -> None:
    if not (sides.a and sides.b):
        raise InputError("A or B is empty. Name two files, or two models.")
    if sides.prompts is not None:
        if sides.column_a or sides.column_b:
            raise InputError("--column-a and --column-b are for two files. For the file of prompts, use --column.")
    elif _SERVER.match(sides.a) or _SERVER.match(sides.b):
        raise InputError("To compare two served models, give them prompts with --prompts FILE.")
    elif sampling != SamplingFlags():
        raise InputError("-n, --max-tokens, --temperature, --top-p and --no-chat are for models, with --prompts.")
