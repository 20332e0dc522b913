"""The policy and the judge get the same tools, and the judge gets the answers that are in the sampled tokens."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from transformers.utils import get_json_schema
from trl import RLOOTrainer

from prometheus_reward import InputError
from prometheus_reward.engines import AnswerReader, PolicyPrompt
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import checked, template_options_of, tools_of
from prometheus_train.overridden import overridden

Row = Mapping[str, Any]
Batch = dict[str, Any]


class Rollouts:
    """A mixin for TRL's online trainers, which by themselves ignore a row's `tools` and `chat_template_kwargs`."""

    _rows: Sequence[Row] = ()
    """Those whose prompts are being sampled."""
    _sampled: list[Sampled]
    """What came of them."""
    _completion_ids: list[list[int]]

    def sample_rows(self: Any, rows: Sequence[Row]) -> list[Sampled]:
        """A completion for each row, generated as in training. Every rank must call it."""
        self._rows = rows
        self._generate([row["prompt"] for row in rows])
        return self._sampled

    def shown_to_policy(self: Any, row: Row) -> PolicyPrompt:
        """The row's prompt, with its own tools and template options and those of the trainer."""
        prompt = row.get("prompt", [])  # An environment may supply it.
        tools, options = _own_tools_and_options(row)
        if tools or options:
            self._check_that_policy_can_see(prompt, "tools" if tools else "chat_template_kwargs")
        if isinstance(prompt, str):
            return PolicyPrompt(prompt)
        options = self.chat_template_kwargs | options
        in_options = options.pop("tools", None)
        return PolicyPrompt(prompt, tools or self._schemas_of_callable_tools(row) or tools_of(in_options), options)

    def _check_that_policy_can_see(self: Any, prompt: Any, column: str) -> None:
        if isinstance(prompt, str):
            raise InputError(
                f"A plain prompt gets no chat template, so the policy wouldn't see its row's `{column}`. "
                "Make the prompts lists of messages, or remove that column."
            )
        if getattr(self, "tools", None) or getattr(self, "rollout_func", None):
            raise InputError(
                f"With the trainer's `tools`, an environment or a `rollout_func`, the policy wouldn't see the "
                f"dataset's `{column}`. Remove that column, and give the trainer what all rows should get."
            )

    def _schemas_of_callable_tools(self: Any, row: Row) -> list[dict[str, Any]]:
        tools = getattr(self, "tools", [])  # RLOO has none.
        if getattr(self, "environment_factories", None):
            tools = self._env_tools.get(row.get("environment") if self._multi_environment else None, [])
        return [get_json_schema(tool) for tool in tools]

    # Inside TRL's trainer

    def _set_signature_columns_if_needed(self: Any) -> None:
        """These are the columns that `remove_unused_columns` keeps."""
        super()._set_signature_columns_if_needed()  # type: ignore[misc]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, "tools", "chat_template_kwargs"]))

    def _generate_and_score_completions(self, inputs: list[Any]) -> Any:
        self._rows = inputs
        return super()._generate_and_score_completions(inputs)  # type: ignore[misc]

    def _tokenize_prompts(self: Any, prompts: list[Any]) -> Any:
        tokenize = super()._tokenize_prompts  # type: ignore[misc]
        if not any(any(_own_tools_and_options(row)) for row in self._rows):
            return tokenize(prompts)
        prompt_ids = []
        images: list[Any] = []
        for row, prompt in zip(self._rows, prompts, strict=True):
            with self._rendering(self.shown_to_policy(row)):
                [ids], own_images = tokenize([prompt])
            prompt_ids.append(ids)
            images += own_images or [[]]
        return prompt_ids, images if any(images) else None

    def _rendering(self: Any, shown: PolicyPrompt) -> AbstractContextManager[None]:
        """Makes one row's tools and options the trainer's, so that TRL renders its prompt with them."""
        if isinstance(self, RLOOTrainer):
            return overridden(self, chat_template_kwargs=shown.template_arguments)
        return overridden(self, tools=shown.tools, chat_template_kwargs=shown.template_options)

    def _generate(self: Any, prompts: list[Any]) -> Any:
        shown = [self.shown_to_policy({**row, "prompt": p}) for row, p in zip(self._rows, prompts, strict=True)]
        generated = self._sample_tokens(prompts)
        if isinstance(self, RLOOTrainer):
            prompt_ids, completion_ids, completions = generated
            masks = None
        else:
            prompt_ids, completion_ids, masks, completions, *_ = generated
        self._sampled, self._completion_ids = [], completion_ids
        for i, completion in enumerate(completions):
            mask = [1] * len(completion_ids[i]) if masks is None else masks[i]
            read = self._answer_reader.read
            answer = checked("completion", read, shown[i], prompt_ids[i], completion_ids[i], mask, completion)
            self._sampled.append(Sampled(completion, answer, shown[i].tools))
        return generated

    def _sample_tokens(self, prompts: list[Any]) -> Any:
        return super()._generate(prompts)  # type: ignore[misc]

    @functools.cached_property
    def _answer_reader(self: Any) -> AnswerReader:
        return AnswerReader(self._tokenizer, self.eos_token_ids)


def _own_tools_and_options(row: Row) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    try:
        return tools_of(row.get("tools")), template_options_of(row.get("chat_template_kwargs"))
    except InputError as error:
        raise InputError(f"A row's `tools` or `chat_template_kwargs` can't be read: {error}.") from error
