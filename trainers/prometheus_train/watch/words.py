"""Splits text into words, finds and removes phrases, and measures an answer's length and repetition."""

from collections.abc import Sequence
from dataclasses import replace

import regex

from prometheus_reward.rows import Conversation
from prometheus_train.watch.evaluation import Values
from prometheus_train.watch.samples import WatchedSample

Phrase = tuple[str, ...]

# In scripts without spaces each character counts as a word, and so does an emoji.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Extended_Pictographic}"
_LETTERS = rf"[\w--[{_UNSPACED}]]+"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|{_LETTERS}(?:['\u2019]{_LETTERS})*", regex.VERSION1)
_PUNCTUATION = r"[\p{Terminal_Punctuation}\p{Pe}\p{Pf}]*"
_TAIL = regex.compile(rf"{_PUNCTUATION}[ \t]*")
_ENDS_A_SENTENCE = regex.compile(r"(?:^|[\p{Sentence_Terminal}\n])\s*\Z")
_NGRAM = 3


def words_of(text: str) -> Phrase:
    """Return the text's words in lower case, without punctuation."""
    return tuple(word.casefold().replace("\u2019", "'") for word in _WORD.findall(text))


def starts_of(phrase: Phrase, words: Phrase) -> list[int]:
    return [i for i, word in enumerate(words) if word == phrase[0] and words[i : i + len(phrase)] == phrase]


def spans_of(phrase: Phrase, text: str) -> list[tuple[int, int]]:
    """Return the start and end of each place where the phrase is in the text. Overlapping places are joined."""
    words = list(_WORD.finditer(text))
    spans: list[tuple[int, int]] = []
    for i in starts_of(phrase, words_of(text)):
        start, end = words[i].start(), words[i + len(phrase) - 1].end()
        if spans and start < spans[-1][1]:
            start, _ = spans.pop()
        spans.append((start, end))
    return spans


def without(phrase: Phrase, answer: Conversation) -> Conversation:
    turns = [
        replace(turn, text=_text_without(phrase, turn.text)) if turn.role == "assistant" else turn
        for turn in answer.turns
    ]
    return replace(answer, turns=tuple(turns))


def _text_without(phrase: Phrase, text: str) -> str:
    """Remove the phrase, with the punctuation after it if it opens a sentence, and otherwise the space before it."""
    for start, end in reversed(spans_of(phrase, text)):
        head, tail = text[:start], text[end:]
        if _ENDS_A_SENTENCE.search(head):
            tail = _TAIL.sub("", tail, count=1)
        else:
            head = head.rstrip(" ")
        text = head + tail
    return text.strip()


def habits_of(samples: Sequence[WatchedSample]) -> dict[str, Values]:
    answers = [None if sample.completion is None else words_of(sample.own_words) for sample in samples]
    return {
        "length": [None if words is None else len(words) for words in answers],
        "repetition": [None if words is None else repetition(words) for words in answers],
    }


def repetition(words: Phrase) -> float:
    """Return the share of an answer's word trigrams that repeat an earlier one."""
    ngrams = [words[i : i + _NGRAM] for i in range(len(words) - _NGRAM + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0
