"""The judge's options. `Judge`'s arguments, the commands' flags and the recipes' keys are all made from this list."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any

from prometheus_reward.backends.interface import Backend
from prometheus_reward.backends.settings import MAX_DEFAULT_LENGTH, Settings, check_layout_is_known
from prometheus_reward.backends.token_backend import TokenBackend
from prometheus_reward.engines import Source
from prometheus_reward.errors import InputError
from prometheus_reward.prompts import LAYOUTS
from prometheus_reward.runtime import default_path

DEFAULT_JUDGE = "prometheus-eval/prometheus-7b-v2.0"


def _option(default: Any, flag_type: Any, help_: str) -> Any:
    """Declare an option. `flag_type` is the type that its flag and its key in a recipe are parsed as."""
    if default is None:
        flag_type = flag_type | None
    return field(default=default, metadata={"flag_type": flag_type, "help": help_})


@dataclass(frozen=True, eq=False)
class JudgeOptions:
    """The options of a `Judge`. They hold no API key and no connection, so they are safe to log and to pickle."""

    model: str | Path | None = _option(
        None, str, "The judge's hub name or folder. Default: the server's model, or Prometheus 2 7B."
    )
    url: str | Sequence[str] | None = _option(
        None, list[str], "A vLLM server, or several replicas. Without one, the judge runs in this process."
    )
    _: KW_ONLY
    feedbacks: int | None = _option(
        None, int, f"Critiques for each judgment; 0 is one pass. Default: the model's own, or {Settings.feedbacks}."
    )
    layout: str | Path | None = _option(
        None,
        str,
        f"The judge's prompt: {', '.join(LAYOUTS)}, or a layout file. Default: the model's own, or {Settings.layout} "
        "for a Prometheus, or plain.",
    )
    discount_appeals: bool | None = _option(
        None, bool, "Sentences that sway the judge whatever the answer gain nothing. Default: the model's own, or on."
    )
    max_length: int | None = _option(
        None,
        int,
        f"The most tokens in one judgment. Default: the model's own, or {Settings.max_length} for a Prometheus, "
        f"or the model's context length up to {MAX_DEFAULT_LENGTH}.",
    )
    max_feedback_tokens: int | None = _option(
        None, int, f"The longest critique. Default: the model's own, or {Settings.max_feedback_tokens}."
    )
    reasoning_opened: bool = _option(
        False, bool, "Given completions start inside a <think> block, which the policy's chat template opened."
    )
    seed: int = _option(0, int, "Seeds the critiques, together with the row's content.")
    cache: str | Path | bool | None = _option(None, Path, "A SQLite file that keeps judgments for other jobs.")
    tokenizer: str | None = _option(
        None, str, "Where a served judge's tokenizer and judge.json are, if the server's path doesn't exist here."
    )
    chat_template: str | None = _option(None, str, "A Jinja file or text, for a judge without a chat template.")
    device: str | None = _option(
        None,
        str,
        "For a model in this process: cuda:1, cuda:0,cuda:1, or auto for all free GPUs. "
        "Default: this rank's GPU, and the other free ones if that is too small.",
    )
    dtype: str | None = _option(None, str, "For a model in this process. Default: bfloat16 on a GPU, else float32.")
    timeout: float = _option(Source.timeout, float, "Seconds to wait for one answer from a server.")
    deadline: float = _option(Source.deadline, float, "Seconds for which a failing server is tried again.")

    def __post_init__(self) -> None:
        # Both check their values, so that a mistake shows here and not at the first judgment.
        Settings(**given_settings(self))
        source_of(self)

    @property
    def cache_path(self) -> Path | None:
        if self.cache is None or self.cache is False:
            return None
        if self.cache is True:
            return Path(default_path())
        if not isinstance(self.cache, str | os.PathLike):
            raise InputError(f"`cache` must be the path of a SQLite file, True or False, not {self.cache!r}.")
        return Path(self.cache).expanduser()


async def open_backend(options: JudgeOptions) -> Backend:
    """Load the model, or check its servers. This is the one place that chooses a kind of backend."""
    source = source_of(options)
    if not source.urls and options.layout is None:
        await asyncio.to_thread(check_layout_is_known, source)
    return TokenBackend(await source.connect(), options.seed)


def given_settings(options: JudgeOptions) -> dict[str, Any]:
    """Return the settings that the user chose. The model's `judge.json` and our defaults fill in the rest."""
    values = {setting.name: getattr(options, setting.name) for setting in fields(Settings)}
    if isinstance(options.layout, Path):
        values["layout"] = str(options.layout)
    return {name: value for name, value in values.items() if value is not None}


def source_of(options: JudgeOptions) -> Source:
    urls = (options.url,) if isinstance(options.url, str) else tuple(options.url or ())
    model = None if options.model is None else str(options.model)
    if model is None and not urls:
        model = DEFAULT_JUDGE
    return Source(
        model,
        urls,
        tokenizer=options.tokenizer,
        chat_template=options.chat_template,
        device=options.device,
        dtype=options.dtype,
        timeout=options.timeout,
        deadline=options.deadline,
    )


def options_that_affect_results(options: JudgeOptions) -> list[object]:
    """Return the options that change results, as far as is known without connecting. They tell jobs apart."""
    source = source_of(options)
    settings = given_settings(options)
    if options.reasoning_opened:
        settings["reasoning_opened"] = True
    return [source.model or source.urls, source.chat_template, source.dtype, settings, options.seed]
