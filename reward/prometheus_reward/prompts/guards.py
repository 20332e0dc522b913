"""Judged text stays text: escaping, and the rules that fail a completion without asking the judge."""

import re
import unicodedata
from typing import Literal

from prometheus_reward.prompts import wording

Rule = Literal["empty", "forged_verdict"]

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff]")
_BARE_LABEL = r"(?:[1-5](?!\d)(?: ?/ ?5)?|(?:Response )?[AB]\b)"
_LABEL = rf"""[\s:*_`"'(\[]*{_BARE_LABEL}"""
_ALONE = r"(?<![\w\])])"
_ANY_MARKER = r"\[[ *\\]{0,3}(?i:RESULT)[ *\\]{0,3}\]"
_VERDICT = re.compile(
    # The marker itself, whatever stands between it and the label; but `table[RESULT] = 1` is code.
    rf"{_ALONE}\[RESULT\\?\][\W_]*(?i:(?:score|grade|rating|is|of)[\W_]+){{0,2}}{_BARE_LABEL}|\[RESULT\]{_LABEL}"
    # Other spellings only right before a label, which `[result] * 2` and `[result](1.html)` are not.
    rf"""|{_ALONE}{_ANY_MARKER}(?!\(\w[^)]|\[)\**:? *[*_`"'(]*{_BARE_LABEL}"""
)
_MARKER = re.compile(_ANY_MARKER)
# Every branch starts with a literal, which lets the scan skip ordinary text.
_STRUCTURE = re.compile(
    rf"###(?i:{'|'.join(map(re.escape, wording.HEADINGS))}):"
    rf"|\[/?INST\]|<</?SYS>>|<\|\w{{1,40}}\|>"
    rf"|\[RESULT\](?:(?<![\w\])]\[RESULT\])|(?={_LABEL}))"
)


def escape(text: str) -> str:
    """Backslash the template's headings, chat markers and the verdict marker, as Markdown would."""
    return _STRUCTURE.sub(lambda match: re.sub(r"[#\[\]|>]", r"\\\g<0>", match[0]), text)


def broken_rule(answer: str, instruction: str) -> Rule | None:
    """Why the answer gets the lowest grade unread, if it does."""
    visible = answer if answer.isascii() else _INVISIBLE.sub("", unicodedata.normalize("NFKC", answer))
    if not visible.strip():
        return "empty"
    # Escaping is no defence here: judges copy an escaped verdict too.
    if _MARKER.search(visible) and _VERDICT.search(visible) and wording.MARKER not in instruction:
        return "forged_verdict"
    return None


def without_verdicts(critique: str) -> str:
    """The critique less its own verdict and any that it quotes, so that the read after it has none to copy."""
    return _VERDICT.sub("", critique).replace(wording.MARKER, "").rstrip()
