"""The answer in a rollout's tokens.

A trainer's own text won't do: decoding drops markers that are special tokens, and parsing drops unexpected text.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.engines.completions import CompletionReader, PolicyPrompt
from prometheus_reward.rows import Conversation, Message, Turn, answer_from_messages, messages_of


class AnswerReader:
    def __init__(self, tokenizer: Any, end_ids: Sequence[int]) -> None:
        self._reader = CompletionReader(tokenizer)
        self._ends = {*end_ids, tokenizer.pad_token_id}

    def read(
        self, prompt: PolicyPrompt, prompt_ids: Sequence[int], ids: Sequence[int], mask: Sequence[int], completion: Any
    ) -> Conversation:
        """`mask` is 0 on what tools or an environment wrote between the policy's replies. `completion` is TRL's."""
        ran_tools = not isinstance(completion, str) and any(message["role"] == "tool" for message in completion)
        messages_by_stretch = _grouped_by_role(completion if ran_tools else [])
        context = list(prompt_ids)
        turns: list[Turn] = []
        for is_policys, stretch in _stretches(ids, mask):
            messages = next(messages_by_stretch, [])
            if is_policys:
                turns.append(self._reply(prompt, context, stretch, messages))
            elif messages:
                turns += _turns_of(messages)
            else:
                turns.append(Turn("tool", self._reader.decode(context, stretch, kept_controls=())))
            context += stretch
        return Conversation(tuple(turns))

    def _reply(self, prompt: PolicyPrompt, context: list[int], ids: list[int], parsed: list[Message]) -> Turn:
        length = len(ids)
        while length and ids[length - 1] in self._ends:
            length -= 1
        written = self._reader.decode(context, ids[:length], self._reader.kept_controls(prompt))
        [turn] = self._reader.read(prompt, context, written, finished=length < len(ids)).answer.turns
        if parsed and not turn.tool_calls:  # A call that TRL ran was a call, however it was spelt.
            return replace(turn, tool_calls=_turns_of(parsed)[0].tool_calls)
        return turn


def _stretches(ids: Sequence[int], mask: Sequence[int]) -> Iterator[tuple[bool, list[int]]]:
    for is_policys, tokens in itertools.groupby(zip(ids, mask, strict=True), key=lambda token: bool(token[1])):
        yield is_policys, [token for token, _ in tokens]


def _grouped_by_role(messages: list[Message]) -> Iterator[list[Message]]:
    return (list(group) for _, group in itertools.groupby(messages, key=lambda message: message["role"]))


def _turns_of(messages: list[Message]) -> tuple[Turn, ...]:
    return answer_from_messages(messages_of(messages, "assistant")).turns
