"""Telling the prompt from the completions, where a dataset has them in one text or one conversation."""

import os
import re
from collections.abc import Sequence
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows import Message, is_blank, messages_of

_ASSISTANT_TURN = "\nAssistant:"
_REPLY_CUE = re.compile(r"(Assistant:|### Response:|\[/INST\]|<\|assistant\|>|<\|im_start\|>assistant)\s*\Z")
_REPLY_ROLES = ("assistant", "tool")
_MIN_PROMPT_WORDS = 3
"""A shorter shared start is no prompt, since answers often begin with the same word or two, or return a greeting."""


def split_prompt(prompt: Any, *completions: Any) -> tuple[Any, ...]:
    """Return the prompt and each completion, cutting the prompt off if they begin with it. `prompt` may be missing."""
    if completions and all(isinstance(each, list) for each in completions):
        return _split_chats(prompt, completions)
    if completions and all(isinstance(each, str) for each in completions):
        return _split_texts(prompt, completions)
    return prompt, *completions


def split_shared_words(chosen: str, rejected: str) -> tuple[str | None, str, str]:
    """Split off the words that two plain texts start with as their prompt. The prompt is None if they are too few."""
    common = _common_start([chosen, rejected])
    end = max(common.rfind(" "), common.rfind("\n"), 0)
    if len(common[:end].split()) < _MIN_PROMPT_WORDS:
        return None, chosen, rejected
    return common[:end], chosen[end:], rejected[end:]


def split_last_reply(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a conversation before its last reply, which includes the reply's tool calls and their results."""
    start = len(messages)
    while start and messages[start - 1]["role"] in _REPLY_ROLES:
        start -= 1
    return messages[:start], messages[start:]


def _split_chats(prompt: Any, completions: Sequence[list[Any]]) -> tuple[Any, ...]:
    try:
        chats = [messages_of(each, "assistant") for each in completions]
        given = [] if is_blank(prompt) else messages_of(prompt, "user")
    except InputError:
        return prompt, *completions  # The error is reported later, when each is read by itself.
    if not all(chat and chat[0]["role"] not in _REPLY_ROLES for chat in chats):
        return prompt, *completions

    # A single chat is compared with the given prompt. The empty message lets all of that prompt count as shared.
    shared = _shared_messages(chats if len(chats) > 1 else [chats[0], [*given, {}]])
    if len(chats) > 1 and any(chat[shared]["role"] not in _REPLY_ROLES for chat in chats):
        raise InputError("the conversations don't share one; they differ before the reply, or have no reply")
    if not shared or (len(chats) == 1 and shared < len(given)):
        return prompt, *completions
    # Whole conversations win over `prompt`, since some datasets repeat only the last question there.
    prompt_says_more = len(given) > shared and given[-shared:] == chats[0][:shared]
    if not prompt_says_more:
        prompt = completions[0][:shared]
    return prompt, *(each[shared:] for each in completions)


def _shared_messages(chats: Sequence[list[Message]]) -> int:
    """Count the opening messages that all chats have in common. Each chat keeps at least its last message."""
    shared, most = 0, min(map(len, chats)) - 1
    while shared < most and all(chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    return shared


def _split_texts(prompt: Any, texts: Sequence[str]) -> tuple[Any, ...]:
    if is_blank(prompt) and len(texts) > 1:
        before, turn, _ = _common_start(texts).rpartition(_ASSISTANT_TURN)
        if turn:
            return before + turn, *(text[len(before + turn) :] for text in texts)
    elif isinstance(prompt, str) and _is_repeated(prompt, texts):
        return prompt, *(text.removeprefix(prompt) for text in texts)
    return prompt, *texts


def _is_repeated(prompt: str, texts: Sequence[str]) -> bool:
    """Return whether the dataset put the prompt before each completion. If the policy did, the judge must see that."""
    if not all(text.startswith(prompt) for text in texts):
        return False
    if _REPLY_CUE.search(prompt):
        return True
    if len(texts) == 1 or len(prompt.split()) < _MIN_PROMPT_WORDS:
        return False
    rests = [text.removeprefix(prompt) for text in texts]
    ends_between_words = not prompt[-1].isalnum() or all(rest[:1].isspace() for rest in rests)
    return ends_between_words and all(rest.strip() for rest in rests)


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071
