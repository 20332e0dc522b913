"""Groups of options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampling, Source
from prometheus_reward.errors import InputError
from prometheus_reward.judge import Judge
from prometheus_reward.judging import MAX_CANDIDATES, Layout
from prometheus_reward.runtime import default_path


@dataclass(frozen=True)
class FileOptions:
    source: Annotated[str, Argument(metavar="IN", help="A file, a saved dataset, a hub dataset, or - for stdin.")]
    output: Annotated[str, Option("--output", "-o", help="A .jsonl or .parquet file, or - for stdout.")]
    column: Annotated[list[str] | None, Option(help="Another column name, as prompt=question. Repeatable.")] = None
    split: Annotated[str | None, Option(help="The dataset's split.")] = None
    subset: Annotated[str | None, Option(help="The hub dataset's subset.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output that another job wrote.")] = False


@dataclass(frozen=True)
class JudgeOptions:
    judge: Annotated[str | None, Option(help="Hub name or folder. Default: the server's, or Prometheus 2 7B.")] = None
    url: Annotated[list[str] | None, Option(help="A vLLM server. Repeatable. Default: run in this process.")] = None
    rubric: Annotated[str | None, Option(help="Name, file or text. Default: each row's own, else helpfulness.")] = None
    feedbacks: Annotated[int | None, Option(help="Critiques for each judgment. Default: the model's own, or 3.")] = None
    layout: Annotated[Layout | None, Option(help="Section order. Default: the model's own, or published.")] = None
    seed: Annotated[int, Option(help="Seed of the critiques and samples.")] = 0
    max_length: Annotated[int | None, Option(help="The judge's length budget in tokens. Default: 4096.")] = None
    max_feedback_tokens: Annotated[int | None, Option(help="The longest critique. Default: 1024.")] = None
    cache: Annotated[Path | None, Option(help="The cache that jobs share. Default: in the user's cache folder.")] = None
    no_cache: Annotated[bool, Option("--no-cache", help="Share nothing with other jobs.")] = False
    tokenizer: Annotated[str | None, Option(help="The served judge's tokenizer, if its path isn't here.")] = None
    chat_template: Annotated[str | None, Option(help="A Jinja file, for a judge without a chat template.")] = None
    device: Annotated[str | None, Option(help="For models in this process, such as cuda:1.")] = None
    dtype: Annotated[str | None, Option(help="For models in this process, such as bfloat16.")] = None
    timeout: Annotated[float, Option(help="Seconds to wait for one answer from a server.")] = Source.timeout
    deadline: Annotated[float, Option(help="Seconds for which a failing server is tried again.")] = Source.deadline

    def build(self) -> Judge:
        options = {name: value for name, value in vars(self).items() if name not in ("judge", "rubric", "no_cache")}
        options["cache"] = None if self.no_cache else self.cache or default_path()
        return Judge(self.judge, **options)


@dataclass(frozen=True)
class PolicyOptions:
    policy: Annotated[str | None, Option(help="Sample the completions from this model.")] = None
    policy_url: Annotated[list[str] | None, Option(help="A vLLM server with the policy. Repeatable.")] = None
    n: Annotated[int | None, Option("-n", min=1, max=MAX_CANDIDATES, help="Samples for each prompt. Default: 8.")] = (
        None
    )
    max_tokens: Annotated[int, Option(min=1, help="The longest sample.")] = 1024
    temperature: Annotated[float, Option(min=0, help="Of the samples.")] = 1.0
    top_p: Annotated[float, Option(help="Of the samples.")] = 1.0

    def build(self, judge: JudgeOptions) -> Policy | None:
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
        return Policy(source, Sampling(self.n or 8, self.max_tokens, self.temperature, self.top_p))


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter as that dataclass's fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in own.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    flat = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**built, **values)

    flattened.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return flattened
