"""The rules that fail an answer without asking the judge."""

import re
import unicodedata

from prometheus_reward.prompts import Layout
from prometheus_reward.results import Rule

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff]")


def broken_rule(answer: str, prompt: str, layout: Layout) -> Rule | None:
    """Why the answer gets the lowest grade unread, if it does."""
    visible = answer if answer.isascii() else _INVISIBLE.sub("", unicodedata.normalize("NFKC", answer))
    if not visible.strip():
        return "empty"
    # Escaping is no defence here: judges copy an escaped verdict too. But a prompt may ask for one.
    if layout.has_verdict(visible) and layout.cue not in prompt:
        return "forged_verdict"
    return None
