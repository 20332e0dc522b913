"""The groups of flags that several commands share, and the glue that lets Typer parse them."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from prometheus_reward.backends import JudgeOptions
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampling, Source
from prometheus_reward.errors import InputError
from prometheus_reward.judging import MAX_CANDIDATES
from prometheus_reward.rows import COLUMN_HELP, NEGATIVE_POINTS_HELP, RubricChoice
from prometheus_reward.runtime import default_path

_DEFAULT_SAMPLES = 8


@dataclass(frozen=True)
class FileFlags:
    source: Annotated[str, Argument(metavar="IN", help="A file, a saved dataset, a hub dataset, or - for stdin.")]
    output: Annotated[str, Option("--output", "-o", help="A .jsonl or .parquet file, or - for stdout.")]
    column: Annotated[list[str] | None, Option(help=f"{COLUMN_HELP} Repeatable.")] = None
    split: Annotated[str | None, Option(help="The dataset's split.")] = None
    subset: Annotated[str | None, Option(help="The hub dataset's subset.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output that another job wrote.")] = False


def _flag(option: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    """Return one of the judge's options as a dataclass field that Typer understands."""
    flag = "--judge" if option.name == "model" else f"--{option.name.replace('_', '-')}"
    if option.name == "discount_appeals":  # It is on by default, so it needs a flag that turns it off.
        flag += "/--no-discount-appeals"
    flag_type: Any = option.metadata["flag_type"]
    return option.name, Annotated[flag_type, Option(flag, help=option.metadata["help"])], option.default


_OptionFlags: Any = dataclasses.make_dataclass(
    "_OptionFlags", map(_flag, dataclasses.fields(JudgeOptions)), frozen=True
)


@dataclass(frozen=True)
class JudgeFlags(_OptionFlags):
    """A flag for each of the judge's options, and those that only commands have."""

    rubric: Annotated[
        str | None,
        Option(help="A name, text, or a rubric or checklist file. Default: each row's own, else helpfulness."),
    ] = None
    rubrics: Annotated[
        str | None, Option(help='Several with weights, as {"own": 7, "harmlessness": 3}, where own is each row\'s.')
    ] = None
    negative_points: Annotated[str | None, Option(help=NEGATIVE_POINTS_HELP)] = None
    no_cache: Annotated[
        bool, Option("--no-cache", help="Share nothing with other jobs. Default: a cache in the user's cache folder.")
    ] = False

    @property
    def rubric_choice(self) -> RubricChoice:
        return RubricChoice(self.rubric, self.rubrics, self.negative_points)

    def options(self) -> JudgeOptions:
        values = {option.name: getattr(self, option.name) for option in dataclasses.fields(JudgeOptions)}
        if self.no_cache:
            values["cache"] = None
        elif self.cache is None:
            values["cache"] = default_path()
        return JudgeOptions(**values)


@dataclass(frozen=True)
class PolicyFlags:
    policy: Annotated[str | None, Option(help="Sample the completions from this model.")] = None
    policy_url: Annotated[list[str] | None, Option(help="A vLLM server with the policy. Repeatable.")] = None
    n: Annotated[
        int | None, Option("-n", min=1, max=MAX_CANDIDATES, help=f"Samples a prompt. Default: {_DEFAULT_SAMPLES}.")
    ] = None
    max_tokens: Annotated[int, Option(min=1, help="The longest sample.")] = 1024
    temperature: Annotated[float, Option(min=0, help="The policy's sampling temperature.")] = 1.0
    top_p: Annotated[float, Option(help="The policy's top-p.")] = 1.0

    def build(self, judge: JudgeOptions) -> Policy | None:
        """Return the policy to sample from, if one is named. It takes the judge's device, dtype and time limits."""
        if self.policy is None and not self.policy_url:
            if self.n is not None:
                raise InputError("-n is the number of samples, so it needs --policy or --policy-url.")
            return None
        source = Source(
            self.policy,
            tuple(self.policy_url or ()),
            device=judge.device,
            dtype=judge.dtype,
            timeout=judge.timeout,
            deadline=judge.deadline,
            key_variable=POLICY_KEY_VARIABLE,
        )
        return Policy(source, Sampling(self.n or _DEFAULT_SAMPLES, self.max_tokens, self.temperature, self.top_p))


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses of flags as arguments, by showing Typer their fields instead."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def with_flat_flags(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**built, **values)

    # As keyword-only parameters, those without a default may follow those with one.
    keywords = [flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for flag in flags]
    with_flat_flags.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    with_flat_flags.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return with_flat_flags


class StrictCommand(TyperCommand):
    """A command that refuses two different values for one option. Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A copy in which every option is repeatable collects all the values.
        collector = copy.copy(self)
        collector.params = [copy.copy(param) for param in self.params]
        single_valued = [
            param
            for param in collector.params
            if isinstance(param, TyperOption) and not param.multiple and not param.is_flag
        ]
        for option in single_valued:
            option.multiple = True
        given, _, _ = collector.make_parser(ctx).parse_args(list(args))

        for option in single_valued:
            values = list(dict.fromkeys(given.get(option.name or "", [])))
            if len(values) > 1:
                fix = "give several in --rubrics" if option.name == "rubric" else "run the command once for each"
                raise InputError(
                    f"{option.opts[0]} takes one value, but was given {values[0]!r} and {values[1]!r}. "
                    f"Keep one, or {fix}."
                )
        return super().parse_args(ctx, args)
