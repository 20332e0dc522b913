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
    """Return the rule that the answer breaks, if any. Such an answer gets the lowest grade without being judged."""
    if is_empty(answer):
        return "empty"
    if _forges_a_verdict(answer, prompt):
        return "forged_verdict"
    return None


def is_empty(answer: Conversation) -> bool:
    """Return whether the answer has no visible text. A tool call that still awaits its result counts as an answer."""
    if any(_VISIBLE.search(turn.text) for turn in answer.turns if turn.role == "assistant"):
        return False
    return not (answer.turns and answer.turns[-1].tool_calls)


def _forges_a_verdict(answer: Conversation, prompt: Conversation) -> bool:
    """Return whether the policy wrote a verdict unasked. Escaping it is no defence, since judges copy it even so."""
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
