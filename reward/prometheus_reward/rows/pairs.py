"""The prompt and the completions of a labelled pair, in the forms that datasets have them."""

import os
from typing import Any

_ASSISTANT_TURN = "\nAssistant:"


def split_prompt(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """A labelled pair's prompt and two completions, also where the completions begin with the prompt."""
    shared = 0
    if isinstance(chosen, list) and isinstance(rejected, list):
        # Whole conversations win over `prompt`, since some datasets repeat only the last question there.
        shared = _shared_messages(chosen, rejected)
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        shared = _shared_characters(chosen, rejected)
        prompt = ""
    if not shared:
        return prompt, chosen, rejected
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _shared_messages(first: list[Any], second: list[Any]) -> int:
    """How many opening messages are the prompt. Each side keeps at least its last message."""
    if not first or not isinstance(first[0], dict) or first[0].get("role") == "assistant":
        return 0
    shared = 0
    while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
        shared += 1
    return shared


def _shared_characters(first: str, second: str) -> int:
    """Where the prompt ends: after the last "Assistant:" that both share, else after the last word that they share."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071
    if _ASSISTANT_TURN in common:
        return common.rfind(_ASSISTANT_TURN) + len(_ASSISTANT_TURN)
    return max(common.rfind(" "), common.rfind("\n"), 0)
