"""The `versus` command."""

import re
from dataclasses import dataclass, replace
from os.path import expanduser
from typing import Annotated

from typer import Argument, Option

from prometheus_reward.backends import JudgeOptions
from prometheus_reward.cli.flags import JudgeFlags, PolicyFlags, with_flag_groups
from prometheus_reward.engines import Policy
from prometheus_reward.errors import InputError
from prometheus_reward.jobs import Files
from prometheus_reward.judging import MAX_CANDIDATES

_SERVER = re.compile(r"https?://|[\w.-]+:\d+(/|#|$)")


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
    _check(sides, sampling)
    from prometheus_reward.versus import versus_files, versus_models

    options = judge.options()
    if sides.prompts is None:
        a, b = sides.files(sides.a, sides.column_a), sides.files(sides.b, sides.column_b)
        versus_files(a, b, options, judge.rubric_choice)
    else:
        first, second = sampling.policy(sides.a, options), sampling.policy(sides.b, options)
        versus_models(first, second, sides.files(sides.prompts), options, judge.rubric_choice)


def _check(sides: SideFlags, sampling: SamplingFlags) -> None:
    if not (sides.a and sides.b):
        raise InputError("A or B is empty. Name two files, or two models.")
    if sides.prompts is not None:
        if sides.column_a or sides.column_b:
            raise InputError("--column-a and --column-b are for two files. For the file of prompts, use --column.")
    elif _SERVER.match(sides.a) or _SERVER.match(sides.b):
        raise InputError("To compare two served models, give them prompts with --prompts FILE.")
    elif sampling != SamplingFlags():
        raise InputError("-n, --max-tokens, --temperature, --top-p and --no-chat are for models, with --prompts.")
