"""The judge as programs call it."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from prometheus_reward.engines import Engine, Memo, Source, open_cache
from prometheus_reward.errors import InputError
from prometheus_reward.judging import DEFAULT_JUDGE, Judging, Layout, Method, Settings, model_defaults
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import References, Rubrics, Text, answer_of, column, tasks_of
from prometheus_reward.runtime import SHARED_BYTES, Store, loop


class Judge:
    """Grades, compares and ranks completions. It loads or connects on first use, and can be pickled.

    Args:
        model: A hub name or a folder. By default the server's model, or Prometheus 2 7B in this process.
        url: A vLLM server, or a list of replicas. Without one, the model runs in this process.
        feedbacks, layout, max_length, max_feedback_tokens: See `Settings`. The model's `judge.json` fills those
            left out.
        seed: With a row's content, it decides the sampled critiques.
        cache: A SQLite file in which to keep judgments.
        tokenizer: Where the tokenizer and `judge.json` are, if the served model's path doesn't exist here.
        chat_template: A Jinja file or text, for a model without a chat template.
        device, dtype: For a model in this process. By default this rank's GPU, else float32 on the CPU.
        timeout: Seconds to wait for one answer from the server.
        deadline: Seconds for which failed requests are tried again, before `JudgeUnavailable`.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        url: str | Sequence[str] | None = None,
        *,
        feedbacks: int | None = None,
        layout: Layout | None = None,
        max_length: int | None = None,
        max_feedback_tokens: int | None = None,
        seed: int = 0,
        cache: str | Path | None = None,
        tokenizer: str | None = None,
        chat_template: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        timeout: float = Source.timeout,
        deadline: float = Source.deadline,
    ) -> None:
        given: dict[str, Any] = {
            "feedbacks": feedbacks,
            "layout": layout,
            "max_length": max_length,
            "max_feedback_tokens": max_feedback_tokens,
        }
        self._chosen = {name: value for name, value in given.items() if value is not None}
        Settings(**self._chosen)
        urls = (url,) if isinstance(url, str) else tuple(url or ())
        name = str(model) if model is not None else None if urls else DEFAULT_JUDGE
        self.source = Source(name, urls, tokenizer, chat_template, device, dtype, timeout, deadline)
        self.seed, self.cache = seed, None if cache is None else Path(cache).expanduser()
        self._connections: dict[int, asyncio.Task[Judging]] = {}

    def grade(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
    ) -> list[Grade]:
        """Grade each completion from 1 to 5. `rubric` is one for all rows or one a row; by default helpfulness."""
        tasks = tasks_of(prompts, rubric, references)
        answers = map(answer_of, column("completions", completions, len(tasks)))
        return loop.run(self.connect().grade(list(zip(tasks, answers, strict=True))))

    def compare(
        self,
        prompts: Sequence[Text],
        completions_a: Sequence[Text],
        completions_b: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
    ) -> list[Verdict]:
        """Say which of two completions is better, asking in both orders."""
        tasks = tasks_of(prompts, rubric, references)
        a = map(answer_of, column("completions_a", completions_a, len(tasks)))
        b = map(answer_of, column("completions_b", completions_b, len(tasks)))
        return loop.run(self.connect().compare(list(zip(tasks, a, b, strict=True))))

    def rank(
        self,
        prompts: Sequence[Text],
        candidates: Sequence[Sequence[Text]],
        rubric: Rubrics = None,
        references: References = None,
        *,
        method: Method = "absolute",
    ) -> list[Ranking]:
        """Find each prompt's best candidate, by n grades or by a knockout of n - 1 comparisons."""
        check_method(method)
        tasks = tasks_of(prompts, rubric, references)
        answers = [
            [answer_of(candidate) for candidate in column("candidates[i]", group)]
            for group in column("candidates", candidates, len(tasks))
        ]
        return loop.run(self.connect().rank(list(zip(tasks, answers, strict=True)), method))

    @property
    def decisive(self) -> list[object]:
        """What decides this judge's results, as far as it is known without connecting."""
        source = self.source
        return [source.model or source.urls, source.chat_template, source.dtype, self._chosen, self.seed]

    @property
    def settings(self) -> Settings:
        """The settings in force, the model's own defaults included."""
        return self.connect().settings

    def connect(self, job: Store | None = None) -> Judging:
        """Load the model or check the servers now. With `job`, what is returned also keeps its work in that store."""
        judging = loop.run(self.connected())
        return judging if job is None else loop.run(self._judging(judging.engine, job))

    async def connected(self) -> Judging:
        """The same, from the background loop."""
        process = os.getpid()
        if process not in self._connections:
            self._connections[process] = asyncio.create_task(self._open())
        try:
            return await asyncio.shield(self._connections[process])
        except Exception:
            self._connections.pop(process, None)
            raise

    async def _open(self) -> Judging:
        return await self._judging(await self.source.connect(), None)

    async def _judging(self, engine: Engine, job: Store | None) -> Judging:
        shared = None if self.cache is None else Store(self.cache, SHARED_BYTES)
        memo = Memo(engine, self.seed, await open_cache(engine, job, shared))
        return Judging(engine, memo, model_defaults(engine.tokenizer.source) | self._chosen)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connections": {}}

    def __repr__(self) -> str:
        return f"Judge({self.source.model!r}, url={list(self.source.urls) or None})"


def check_method(method: str) -> None:
    if method not in get_args(Method):
        raise InputError(f"`method` must be 'absolute' or 'pairwise', not {method!r}.")
