"""How long and how repetitive the answers are."""

from collections.abc import Sequence

from prometheus_train.watch.evaluation import Values
from prometheus_train.watch.samples import Sample
from prometheus_train.watch.words import Phrase, words_of

_RUN = 3


def habits_of(samples: Sequence[Sample]) -> dict[str, Values]:
    answers = [None if sample.completion is None else words_of(sample.own_words) for sample in samples]
    return {
        "length": [None if words is None else len(words) for words in answers],
        "repetition": [None if words is None else repetition(words) for words in answers],
    }


def repetition(words: Phrase) -> float:
    """The share of an answer's runs of three words that it has had before."""
    runs = [words[i : i + _RUN] for i in range(len(words) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
