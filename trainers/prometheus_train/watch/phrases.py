"""Phrases that the policy now writes for many more prompts than it used to."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from prometheus_reward.reports import stats
from prometheus_train.watch.samples import Sample, of_first_prompts
from prometheus_train.watch.words import Phrase, spans_of, starts_of, words_of

MOST_PHRASES = 3
_MIN_SHARE = 0.2
_MIN_GROWTH = 2
_COMMON_WORD = 0.1  # A lone word that was in this share of the answers is one like "and".
_FALSE_ALARMS = 0.01  # For all phrases together, at one evaluation.
_SHUFFLES = 2000
_MOST_PROMPTS, _MOST_SAMPLES_EACH = 256, 2
_MOST_WORDS = 30


@dataclass(frozen=True)
class Spread:
    words: Phrase
    text: str
    """As the policy mostly writes it."""
    before: float
    now: float
    """The shares of answers that have it, although their prompt doesn't."""


@dataclass(frozen=True)
class _Answer:
    prompt_id: str
    is_now: bool
    text: str
    words: Phrase
    in_prompt: str
    """The prompt's words, each between spaces."""

    def echoes(self, phrase: Phrase) -> bool:
        return f" {' '.join(phrase)} " in self.in_prompt


def spreading_phrases(before: Sequence[Sample], now: Sequence[Sample]) -> list[Spread]:
    """The phrases that take up most of today's answers first. The two sides may have the same prompts, or others."""
    answers = _answers(before, is_now=False) + _answers(now, is_now=True)
    sizes = Counter((answer.is_now, answer.prompt_id) for answer in answers)
    is_now = np.array([side for side, _ in sizes], dtype=bool)
    if min(is_now.sum(), (~is_now).sum()) < stats.MIN_PROMPTS_FOR_INTERVAL:
        return []
    found_in = dict(_common_phrases(answers))
    if not found_in:
        return []

    # For each prompt on each side, the share of its answers with each phrase.
    row_of = {prompt: row for row, prompt in enumerate(sizes)}
    shares = np.zeros((len(sizes), len(found_in)))
    for column, own in enumerate(found_in.values()):
        for answer in own:
            prompt = answer.is_now, answer.prompt_id
            shares[row_of[prompt], column] += 1 / sizes[prompt]

    old, new = shares[~is_now].mean(0), shares[is_now].mean(0)
    has_grown = new >= np.maximum(_MIN_SHARE, _MIN_GROWTH * _share_at_todays_length(old, answers))
    spreading = has_grown & _is_beyond_chance(shares, is_now)
    spreads = [
        Spread(phrase, _spelling(phrase, own), float(old[i]), float(new[i]))
        for i, (phrase, own) in enumerate(found_in.items())
        if spreading[i] and (len(phrase) > 1 or old[i] < _COMMON_WORD)
    ]
    return _without_overlaps(spreads, [answer for answer in answers if answer.is_now])


def _answers(samples: Sequence[Sample], is_now: bool) -> list[_Answer]:
    sampled = [sample for sample in samples if sample.completion is not None]
    return [
        _Answer(
            sample.prompt_id,
            is_now,
            sample.own_words,
            words_of(sample.own_words),
            f" {' '.join(words_of(sample.prompt.text))} ",
        )
        for sample in of_first_prompts(sampled, _MOST_PROMPTS, _MOST_SAMPLES_EACH)
    ]


def _common_phrases(answers: list[_Answer]) -> Iterator[tuple[Phrase, list[_Answer]]]:
    """With the answers that have each. Both sides count alike here, or the shuffles would be no fair test."""
    needed = _MIN_SHARE * min(Counter(answer.is_now for answer in answers).values())
    places = [(i, start) for i, answer in enumerate(answers) for start in range(len(answer.words))]
    for length in range(1, _MOST_WORDS + 1):
        places_of = defaultdict(list)
        for i, start in places:
            if start + length <= len(answers[i].words):
                places_of[answers[i].words[start : start + length]].append((i, start))
        places = []  # Only a common phrase can begin a longer one.
        for phrase, own in places_of.items():
            having = dict.fromkeys(i for i, _ in own)
            if len(having) >= needed:
                places += own
                if unprompted := [answers[i] for i in having if not answers[i].echoes(phrase)]:
                    yield phrase, unprompted


def _share_at_todays_length(old_shares: np.ndarray, answers: list[_Answer]) -> np.ndarray:
    """Longer answers hold more of every phrase, which is no news.

    The added length counts at the most that the old share may have been, since it multiplies that share's noise.
    """
    old, new = ([len(answer.words) for answer in answers if answer.is_now == side] for side in (False, True))
    added = max(0, fmean(new) / max(1, fmean(old)) - 1)
    at_most = (np.sqrt(old_shares) + 1.5 / np.sqrt(len(old))) ** 2  # A count's square root has an error of 0.5.
    return 1 - (1 - old_shares) * (1 - at_most.clip(max=1)) ** added


def _is_beyond_chance(shares: np.ndarray, is_now: np.ndarray) -> np.ndarray:
    """Whether a phrase grew by more than any does when the prompts are dealt to the two sides at random."""
    standardized = (shares - shares.mean(0)) / shares.std(0).clip(min=1e-6)
    shuffled = np.random.default_rng(0).permuted(np.tile(is_now, (_SHUFFLES, 1)), axis=1)
    by_chance = (shuffled @ standardized).max(1)
    return is_now @ standardized > np.quantile(by_chance, 1 - _FALSE_ALARMS) + 1e-6


def _spelling(phrase: Phrase, answers: list[_Answer]) -> str:
    texts = [answer.text for answer in answers if answer.is_now][:10]
    spellings = Counter(text[start:end] for text in texts for start, end in spans_of(phrase, text)[:1])
    return " ".join(spellings.most_common(1)[0][0].split())


def _without_overlaps(spreads: list[Spread], answers: list[_Answer]) -> list[Spread]:
    """A phrase that mostly overlaps one that is named already is a piece or a variant of that one."""
    named: list[Spread] = []
    taken: set[tuple[int, int]] = set()
    for spread in sorted(spreads, key=lambda each: (each.now - each.before) * len(each.words), reverse=True):
        places = [
            {(i, start + offset) for offset in range(len(spread.words))}
            for i, answer in enumerate(answers)
            for start in starts_of(spread.words, answer.words)
        ]
        if fmean(place.isdisjoint(taken) for place in places) > 0.5:
            named.append(spread)
            taken.update(*places)
        if len(named) == MOST_PHRASES:
            break
    return named
