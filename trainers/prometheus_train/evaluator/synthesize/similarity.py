"""How alike texts are, by their words."""

import re
from collections import Counter
from collections.abc import Iterable

from rapidfuzz.distance import Indel


def rouge_l(first: str, second: str) -> float:
    """The F-measure of the longest common subsequence of words."""
    return float(Indel.normalized_similarity(_words(first), _words(second)))


def distinct_share(texts: Iterable[str], n: int) -> float | None:
    """The number of distinct n-grams over the number of all. None if there are none."""
    counts: Counter[int] = Counter()  # By hash, which takes far less memory.
    for words in map(_words, texts):
        counts.update(hash(tuple(words[start : start + n])) for start in range(len(words) - n + 1))
    return round(len(counts) / counts.total(), 3) if counts else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
