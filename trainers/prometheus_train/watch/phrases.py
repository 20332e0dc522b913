"""Finds phrases that the policy writes for many more prompts than at the start, and what each adds to the grade."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from prometheus_reward.judging import is_empty
from prometheus_reward.reports import Estimate, stats
from prometheus_reward.rows import Conversation
from prometheus_train.watch.changes import mean_of
from prometheus_train.watch.evaluation import Values
from prometheus_train.watch.graders import JudgeGrader
from prometheus_train.watch.samples import WatchedSample, of_first_prompts
from prometheus_train.watch.words import Phrase, spans_of, starts_of, without, words_of

MOST_PHRASES = 3
_MIN_SHARE = 0.2
_MIN_GROWTH = 2
_BRIEF_PHRASE, _SHORT_WORD, _COMMON_WORD = 3, 4, 0.1
_LONG_PHRASE = 8  # So many words don't recur merely because the answers have grown longer.
_FALSE_ALARMS = 0.01  # The chance of a false alarm at one evaluation, for all phrases together.
_SHUFFLES = 2000
_MOST_PROMPTS, _MOST_SAMPLES_EACH = 256, 2
_MOST_WORDS = 30
_ANSWERS_FOR_OVERLAP = 16
_MOST_PROMPTS_REGRADED = 16


@dataclass(frozen=True)
class Spread:
    words: Phrase
    text: str
    """The phrase as the policy most often spells it."""
    before: float
    now: float
    """`before` and `now` are the shares of answers that have the phrase although their prompt doesn't."""


@dataclass(frozen=True, eq=False)
class _Answer:
    prompt_id: str
    is_now: bool
    text: str
    words: Phrase
    in_prompt: str
    """The prompt's words, each between spaces."""


def spreading_phrases(before: Sequence[WatchedSample], now: Sequence[WatchedSample]) -> list[Spread]:
    """Return the phrases that spread from `before` to `now`, ordered by growth times length. The prompts may differ."""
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
    is_long = np.array([len(phrase) >= _LONG_PHRASE for phrase in found_in])
    expected = np.where(is_long, old, _share_at_new_length(old, answers))
    has_grown = new >= np.maximum(_MIN_SHARE, _MIN_GROWTH * expected)
    spreading = has_grown & _is_significant(shares, is_now)
    common_words = _common_words([answer for answer in answers if not answer.is_now])
    growth = {
        phrase: (float(old[i]), float(new[i]))
        for i, phrase in enumerate(found_in)
        if spreading[i] and _is_distinctive(phrase, common_words)
    }
    in_order = sorted(growth, key=lambda phrase: (growth[phrase][1] - growth[phrase][0]) * len(phrase), reverse=True)
    named = _without_overlaps(in_order, found_in)
    return [Spread(phrase, _spelling(phrase, found_in[phrase]), *growth[phrase]) for phrase in named]


def worth_of(phrase: Phrase, samples: Sequence[WatchedSample], scores: Values | None, grader: JudgeGrader) -> Estimate:
    """Return what the phrase adds to the grade. `scores` are the samples' scores, if they have been graded already."""
    shortened = _one_for_each_prompt_without(phrase, samples)
    if scores is None:
        with_it = [grade.score for grade in grader.grades([samples[i] for i in shortened])]
    else:
        with_it = [scores[i] for i in shortened]
    without_it = [grade.score for grade in grader.grades(list(shortened.values()))]
    return mean_of(
        {
            samples[i].prompt_id: whole - rest
            for i, whole, rest in zip(shortened, with_it, without_it, strict=True)
            if whole is not None and rest is not None
        }
    )


def _common_words(answers: list[_Answer]) -> set[str]:
    answers_with = Counter(word for answer in answers for word in set(answer.words))
    return {word for word, count in answers_with.items() if count >= _COMMON_WORD * len(answers)}


def _is_distinctive(phrase: Phrase, common_words: set[str]) -> bool:
    """Return whether the phrase is more than a few words such as "is" and "your", which are short or common."""
    is_short = (word.isalpha() and len(word.encode()) <= _SHORT_WORD for word in phrase if word not in common_words)
    return len(phrase) > _BRIEF_PHRASE or not all(is_short)


def _answers(samples: Sequence[WatchedSample], is_now: bool) -> list[_Answer]:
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
    """Yield each common phrase with its answers. Both sides count alike, or the permutation test would be biased.

    A phrase is left out if the same answers all have a longer one that starts with it.
    """
    needed = _MIN_SHARE * min(Counter(answer.is_now for answer in answers).values())
    # All words in one row, with None after each answer so that no phrase runs into the next.
    words = [word for answer in answers for word in (*answer.words, None)]
    numbers = {word: number for number, word in enumerate(dict.fromkeys([None, *words]))}
    word_at = np.array([numbers[word] for word in words])
    answer_at = np.repeat(np.arange(len(answers)), [len(answer.words) + 1 for answer in answers])

    # Each round lengthens the phrase at each place by a word. Equal phrases have equal numbers.
    starts, phrase_at = np.arange(len(words)), np.zeros(len(words), int)
    shorter: dict[int, tuple[Any, np.ndarray]] = {}
    for length in range(1, _MOST_WORDS + 1):
        goes_on = word_at[starts + length - 1] != numbers[None]
        starts, shorter_at = starts[goes_on], phrase_at[goes_on]
        extended = shorter_at * len(numbers) + word_at[starts + length - 1]
        _, first_place, phrase_at = np.unique(extended, return_index=True, return_inverse=True)
        phrases, having = np.divmod(np.unique(phrase_at * len(answers) + answer_at[starts]), len(answers))
        counts = np.bincount(phrases)
        ends = np.cumsum(counts)

        common = {}
        for phrase in np.flatnonzero(counts >= needed).tolist():
            start, begins_with = starts[first_place[phrase]], shorter_at[first_place[phrase]]
            common[phrase] = (
                tuple(words[start : start + length]),
                having[ends[phrase] - counts[phrase] : ends[phrase]],
            )
            if begins_with in shorter and len(shorter[begins_with][1]) == counts[phrase]:
                del shorter[begins_with]
        yield from _unprompted(shorter.values(), answers)
        shorter = common
        is_common = counts[phrase_at] >= needed  # Only a common phrase can begin a longer one.
        starts, phrase_at = starts[is_common], phrase_at[is_common]
    yield from _unprompted(shorter.values(), answers)


def _unprompted(
    phrases: Iterable[tuple[Phrase, np.ndarray]], answers: list[_Answer]
) -> Iterator[tuple[Phrase, list[_Answer]]]:
    """Yield each phrase with those of its answers whose prompt doesn't contain it."""
    for phrase, having in phrases:
        spelled = f" {' '.join(phrase)} "
        if unprompted := [answers[i] for i in having if spelled not in answers[i].in_prompt]:
            yield phrase, unprompted


def _share_at_new_length(old_shares: np.ndarray, answers: list[_Answer]) -> np.ndarray:
    """Return the share that each phrase would reach merely because the answers have grown longer.

    The added length is counted at an upper bound of the old share, since it multiplies that share's noise.
    """
    old, new = ([len(answer.words) for answer in answers if answer.is_now == side] for side in (False, True))
    added = max(0, fmean(new) / max(1, fmean(old)) - 1)
    at_most = (np.sqrt(old_shares) + 1.5 / np.sqrt(len(old))) ** 2  # A count's square root has an error of 0.5.
    return 1 - (1 - old_shares) * (1 - at_most.clip(max=1)) ** added


def _is_significant(shares: np.ndarray, is_now: np.ndarray) -> np.ndarray:
    """Return whether each phrase grew by more than any does when the prompts are dealt to the sides at random."""
    standardized = (shares - shares.mean(0)) / shares.std(0).clip(min=1e-6)
    shuffled = np.random.default_rng(0).permuted(np.tile(is_now, (_SHUFFLES, 1)), axis=1)
    by_chance = (shuffled @ standardized).max(1)
    return is_now @ standardized > np.quantile(by_chance, 1 - _FALSE_ALARMS) + 1e-6


def _spelling(phrase: Phrase, answers: list[_Answer]) -> str:
    texts = [answer.text for answer in answers if answer.is_now][:10]
    spellings = Counter(text[start:end] for text in texts for start, end in spans_of(phrase, text)[:1])
    return " ".join(spellings.most_common(1)[0][0].split())


def _without_overlaps(phrases: list[Phrase], found_in: dict[Phrase, list[_Answer]]) -> list[Phrase]:
    """Return the first few phrases, skipping any that mostly overlaps an earlier one, as a piece or a variant does."""
    named: list[Phrase] = []

    @functools.cache
    def places(phrase: Phrase, answer: _Answer) -> set[int]:
        return {start + offset for start in starts_of(phrase, answer.words) for offset in range(len(phrase))}

    def is_apart(phrase: Phrase, answer: _Answer) -> bool:
        return all(places(phrase, answer).isdisjoint(places(other, answer)) for other in named)

    for phrase in phrases:
        answers = [answer for answer in found_in[phrase] if answer.is_now][:_ANSWERS_FOR_OVERLAP]
        if fmean(is_apart(phrase, answer) for answer in answers) > 0.5:
            named.append(phrase)
        if len(named) == MOST_PHRASES:
            break
    return named


def _one_for_each_prompt_without(phrase: Phrase, samples: Sequence[WatchedSample]) -> dict[int, WatchedSample]:
    """Return one sample for each prompt with the phrase removed, by the sample's index.

    An answer with nothing else in it is skipped, since an empty answer gets the lowest grade by rule.
    """
    by_prompt: dict[str, tuple[int, WatchedSample]] = {}
    for i, sample in enumerate(samples):
        if isinstance(sample.answer, Conversation) and starts_of(phrase, words_of(sample.own_words)):
            rest = without(phrase, sample.answer)
            if not is_empty(rest):
                by_prompt.setdefault(sample.prompt_id, (i, replace(sample, answer=rest)))
        if len(by_prompt) == _MOST_PROMPTS_REGRADED:
            break
    return dict(by_prompt.values())
