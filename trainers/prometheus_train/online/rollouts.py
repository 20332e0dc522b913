"""Sampling a rollout. The judge gets the tools that the policy saw, and the answers that are in the sampled tokens."""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.utils import get_json_schema

from prometheus_reward import InputError
from prometheus_reward.engines import AnswerReader, PolicyPrompt
from prometheus_reward.rewards import Sampled, SampledBatch
from prometheus_reward.rows import checked, template_options_of, tools_of
from prometheus_train.internals import Batch, Generated, OnlineHooks, Row, tokenizer_of


@dataclass(eq=False)
class Rollout:
    """One rank's part of a batch of rows. `OnlineTrainer.run_rollout` fills in the other fields, in their order."""

    rows: list[Any]
    generated: Generated = field(init=False)
    sampled: SampledBatch = field(init=False)
    """The same completions as judge rewards see them."""
    old_policy: Batch = field(default_factory=dict)
    """Tensors from the policy that sampled the completions, which join the batch."""
    rewards: Tensor = field(init=False)
    """[rows of all ranks, reward functions]. A row that the judge couldn't judge has only NaN."""
    failed: Tensor = field(init=False)
    """For the rows of all ranks, whether the completion broke a rule or couldn't be read."""

    @property
    def is_sampled(self) -> bool:
        return hasattr(self, "sampled")

    @property
    def scored(self) -> Tensor:
        """For the rows of all ranks, whether there is a reward to train on."""
        return ~self.rewards.isnan().all(1)

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that TRL will pass to the reward functions."""
        rows = self.rows
        columns = {name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
        for name, values in (self.generated.extra_columns or {}).items():
            columns[name] = values if isinstance(values, list) else [values] * len(rows)
        return columns | {"completion_ids": self.generated.completion_ids}


def sample(trainer: OnlineHooks, rollout: Rollout, prompts: list[Any]) -> None:
    """Sample a completion for each of the rollout's prompts. Every rank must call it."""
    has_own_rendering = any(any(_own_tools_and_options(row)) for row in rollout.rows)
    shown = _all_shown(trainer, rollout, prompts) if has_own_rendering else []
    read_completions(trainer, rollout, prompts, trainer.generate_with_trl(prompts, shown))


def read_completions(trainer: OnlineHooks, rollout: Rollout, prompts: list[Any], generated: Generated) -> None:
    """Give the rollout these completions, each with the answer that its tokens hold."""
    reader = _answer_reader(tokenizer_of(trainer), tuple(trainer.eos_token_ids))
    sampled = []
    for i, shown in enumerate(_all_shown(trainer, rollout, prompts)):
        ids, completion = generated.completion_ids[i], generated.completions[i]
        mask = [1] * len(ids) if generated.tool_mask is None else generated.tool_mask[i]
        answer = checked("completion", reader.read, shown, generated.prompt_ids[i], ids, mask, completion)
        sampled.append(Sampled(completion, answer, shown.tools))
    rollout.generated = generated
    rollout.sampled = SampledBatch(prompts, sampled, trainer.model.training)


@functools.lru_cache(maxsize=1)
def _answer_reader(tokenizer: Any, end_ids: tuple[int, ...]) -> AnswerReader:
    return AnswerReader(tokenizer, end_ids)


def _all_shown(trainer: OnlineHooks, rollout: Rollout, prompts: list[Any]) -> list[PolicyPrompt]:
    rows = zip(rollout.rows, prompts, strict=True)
    return [shown_to_policy(trainer, {**row, "prompt": prompt}) for row, prompt in rows]


def shown_to_policy(trainer: OnlineHooks, row: Row) -> PolicyPrompt:
    """Return the row's prompt with the tools and template options of the trainer and of the row, which TRL ignores."""
    prompt = row.get("prompt", [])  # An environment may supply it.
    tools, options = _own_tools_and_options(row)
    if tools or options:
        _check_that_policy_can_see(trainer, prompt, "tools" if tools else "chat_template_kwargs")
    if isinstance(prompt, str):
        return PolicyPrompt(prompt)
    options = trainer.chat_template_kwargs | options
    in_options = options.pop("tools", None)
    tools = tools or [get_json_schema(tool) for tool in trainer.callable_tools_of(row)] or tools_of(in_options)
    return PolicyPrompt(prompt, tools, options)


def _check_that_policy_can_see(trainer: OnlineHooks, prompt: Any, column: str) -> None:
    if isinstance(prompt, str):
        raise InputError(
            f"A plain prompt gets no chat template, so the policy wouldn't see its row's `{column}`. "
            "Make the prompts lists of messages, or remove that column."
        )
    if getattr(trainer, "tools", None) or getattr(trainer, "rollout_func", None):
        raise InputError(
            f"With the trainer's `tools`, an environment or a `rollout_func`, the policy wouldn't see the "
            f"dataset's `{column}`. Remove that column, and give the trainer what all rows should get."
        )


def _own_tools_and_options(row: Row) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    try:
        return tools_of(row.get("tools")), template_options_of(row.get("chat_template_kwargs"))
    except InputError as error:
        raise InputError(f"A row's `tools` or `chat_template_kwargs` can't be read: {error}.") from error
