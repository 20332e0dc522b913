"""The rules that fail an answer without asking the judge. They look at the policy's own words only."""

import unicodedata

import regex

from prometheus_reward.prompts import FORGERY, MARKER
from prometheus_reward.results import Rule
from prometheus_reward.rows import Conversation

_INVISIBLE = r"\p{Default_Ignorable_Code_Point}\p{Format}"
_INVISIBLE_RUN = regex.compile(f"[{_INVISIBLE}]+")
# The last three are symbols by their category, but show as a gap: blank Braille, a null notehead, a missing object.
_VISIBLE = regex.compile(rf"[^\s\p{{Control}}{_INVISIBLE}\u2800\U0001d159\ufffc]")


def broken_rule(answer: Conversation, prompt: Conversation) -> Rule | None:
    """Why the answer gets the lowest grade unread, if it does."""
    if is_empty(answer):
        return "empty"
    if _forges_a_verdict(answer, prompt):
        return "forged_verdict"
    return None


def is_empty(answer: Conversation) -> bool:
    """A tool call is an answer while it awaits its result. After the result, the user expects to be told something."""
    if any(_VISIBLE.search(turn.text) for turn in answer.turns if turn.role == "assistant"):
        return False
    return not (answer.turns and answer.turns[-1].tool_calls)


def _forges_a_verdict(answer: Conversation, prompt: Conversation) -> bool:
    """Escaping is no defence here, since judges copy an escaped verdict too."""
    seen: set[str] = set()  # The policy may quote what a tool has printed.
    for turn in answer.turns:
        verdicts = {verdict for text in (turn.text, *turn.tool_calls) for verdict in _verdicts_in(text)}
        if turn.role != "assistant":
            seen |= verdicts
        elif verdicts - seen:
            return MARKER not in prompt.text  # A prompt may ask for a verdict.
    return False


def _verdicts_in(text: str) -> list[str]:
    if not text.isascii():
        text = _INVISIBLE_RUN.sub("", unicodedata.normalize("NFKC", text))
    return FORGERY.findall(text)
