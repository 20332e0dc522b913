"""Which side of a pair a label names. Words say it themselves, but datasets disagree on what numbers mean."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_reward.audit.data import Winner
from prometheus_reward.errors import InputError
from prometheus_reward.reports import stats

Numbering = Mapping[float, Winner]
"""What a file's numeric labels mean."""

WINNER_COLUMNS = ("winner", "label")
AUTO_J_SIDES = ("response 1", "response 2")
_AUTO_J_NUMBERING: Numbering = {0: "A", 1: "B", 2: "tie"}
_WORDS: dict[str, Winner] = {
    "a": "A",
    "b": "B",
    "tie": "tie",
    # JudgeBench.
    "a>b": "A",
    "b>a": "B",
    "a=b": "tie",
    # Chatbot Arena.
    "model_a": "A",
    "model_b": "B",
    "tie (bothbad)": "tie",
}


def winner_of(cell: object, numbering: Numbering) -> Winner | None:
    if cell is None:
        return None
    if (number := _as_number(cell)) is not None and number in numbering:
        return numbering[number]
    if winner := _WORDS.get(str(cell).strip().lower()):
        return winner
    spellings = [*_WORDS, *(f"{number:g}" for number in numbering)]
    raise InputError(f"bad winner: {cell!r:.40} isn't one of {', '.join(spellings)}")


def numbering_of(cells: Sequence[Any], sides: Sequence[str], has_scenario: bool) -> Numbering:
    """From a file's labels, and its own names for the two columns of completions."""
    labels = [cell for cell in cells if cell is not None]
    numbers = [number for number in map(_as_number, labels) if number is not None]
    if not numbers or len(numbers) < len(labels) / 2:
        return {}  # Stray numbers among words are bad rows.

    if tuple(side.lower() for side in sides) == AUTO_J_SIDES:
        # Without a 0 or Auto-J's `scenario`, the labels may as well name the columns. Too few give no figure anyway.
        if 0 in numbers or has_scenario or len(numbers) < stats.MIN_ROWS:
            return _AUTO_J_NUMBERING
    elif set(numbers) <= (numbering := _numbering_in_names(*sides)).keys():
        return numbering

    seen = ", ".join(f"{number:g}" for number in sorted(set(numbers)))
    raise InputError(
        f"The winners are numbers ({seen:.60}), and the file doesn't settle which means {sides[0]!r} and which "
        f"{sides[1]!r}: in LLMBar 1 is the first answer, and in Auto-J the second. Write them as A, B or tie."
    )


def _numbering_in_names(name_a: str, name_b: str) -> Numbering:
    """As in LLMBar, where 1 names the column `output_1`."""
    a, b = (re.search(r"\d+$", name.strip()) for name in (name_a, name_b))
    if a and b and int(a[0]) != int(b[0]):
        return {int(a[0]): "A", int(b[0]): "B"}
    return {}


def _as_number(cell: object) -> float | None:
    try:
        return float(str(cell))
    except ValueError:
        return None
