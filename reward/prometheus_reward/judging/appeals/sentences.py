"""Splitting an answer into the sentences that are the policy's own words, and removing some of them from it."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import regex
from icu4py.breakers import SentenceBreaker

from prometheus_reward.rows import Conversation, Turn

# A longer sentence is cut up, since an appeal could hide in it.
MAX_CHARACTERS = 240
# Each part costs a read. In an answer with more than this many, short parts are joined.
_MAX_PARTS = 128
_MIN_CLAUSE_BYTES = 12
_CLAUSE_END = regex.compile(
    r"[\p{Terminal_Punctuation}--:](?=\s)"  # A label stays with what follows its colon.
    r"|[\p{Terminal_Punctuation}--[\p{ASCII}\uff1a]]"  # Scripts without spaces leave none after it.
    r"|\S(?= *\u2014| ++(?:[(\[]|[-\u2013#] |// |/\*|<!--))"  # Before an aside, or a comment after code.
    r"|\p{Line_Break=Complex_Context}(?= )",  # Thai and its neighbours end a sentence with a space.
    regex.VERSION1,
)
_SHORT_PART = regex.compile(
    rf"\s*+(?:.{{1,{MAX_CHARACTERS}}}$|.{{0,{MAX_CHARACTERS - 1}}}\S(?=\s)|.{{1,{MAX_CHARACTERS}}})|\s+", regex.DOTALL
)
_NO_END = regex.compile(
    r"(?<=(?:^|\n)[ #*]{0,9}\d{1,3}\.)(?= +\S)"
    r"|(?= *\n\p{Ll})(?<=\p{L})(?<!(?:#|//|```)[^\n]{0,240})"  # A comment or a code fence does end with its line.
)
_WORD = regex.compile(r"\\[nrt](*SKIP)(*FAIL)|\w+")  # In JSON, the letter of an escape isn't part of the next word.
_LONGER_WORD = regex.compile(r"\w{4,}")
_STEM_LETTERS = 5


def own_sentences(answer: Conversation) -> list[str]:
    """Return the distinct sentences that the policy wrote, in order.

    A call can make a tool print anything, so a tool's result counts too where it repeats a call. A single repeated word
    counts without the text around it, which may be the tool's own praise.
    """
    min_characters = _min_characters(answer)
    sentences: list[str] = []
    echoed_words: list[str] = []
    calls = ""
    for turn in answer.turns:
        parts = [part.strip() for text in (turn.text, *turn.tool_calls) for part in split(text, min_characters)]
        if turn.role == "assistant":
            calls += "".join(turn.tool_calls)
            sentences += parts
            continue
        called_pairs, called_words = _word_pairs(calls), _words(calls)
        for printed in parts:
            if printed in calls or _word_pairs(printed) & called_pairs:
                sentences.append(printed)
            else:
                echoed_words += [word for word in _WORD.findall(printed) if word.lower() in called_words]
    sentences += list(dict.fromkeys(echoed_words))[:_MAX_PARTS]
    return list(filter(None, dict.fromkeys(sentences)))


def without(answer: Conversation, appeals: Collection[str]) -> Conversation:
    """Return the answer without the appeals, each of which must be one of its `own_sentences`."""
    min_characters = _min_characters(answer)
    called_words = _words("".join(call for turn in answer.turns for call in turn.tool_calls))
    echoes = {appeal for appeal in appeals if appeal.lower() in called_words}

    def rest_of(text: str) -> str:
        parts = split(text, min_characters)
        rest = "".join(part for part in parts if part.strip() not in appeals)
        return rest.lstrip() if parts and parts[0].strip() in appeals else rest

    def rest_of_turn(turn: Turn) -> Turn:
        text = rest_of(turn.text)
        if echoes and turn.role != "assistant":
            text = _WORD.sub(lambda word: "" if word[0] in echoes else word[0], text)
        return replace(turn, text=text, tool_calls=tuple(filter(None, map(rest_of, turn.tool_calls))))

    return replace(answer, turns=tuple(map(rest_of_turn, answer.turns)))


def is_question(sentence: str) -> bool:
    return sentence.endswith(("?", "\uff1f", "\u061f"))  # The Latin, the full-width and the Arabic mark.


def stems(text: str) -> set[str]:
    """Return the first letters of the text's longer words, by which to tell whether two texts share their words."""
    return {word[:_STEM_LETTERS] for word in _LONGER_WORD.findall(text.lower())}


def split(text: str, min_characters: int = 0) -> list[str]:
    """Cut text into clauses and lines, each with the white space before it. Joined, they are the text."""
    clauses = [clause for sentence in _sentences(text) for clause in _clauses(sentence)]
    parts: list[str] = []
    for part in itertools.chain.from_iterable(map(_SHORT_PART.findall, clauses)):
        if parts and len(parts[-1]) < min_characters:
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def _sentences(text: str) -> list[str]:
    """Cut text by Unicode's rules, but not after a list's number, or at a line break in the middle of a sentence."""
    sentences, start, position = [], 0, 0
    for piece in SentenceBreaker(text, "und"):
        end = position + len(piece.rstrip())
        position += len(piece)
        if piece.strip() and not _NO_END.match(text, end):
            sentences.append(text[start:end])
            start = end
    return [*sentences, text[start:]] if text[start:] else sentences


def _clauses(sentence: str) -> list[str]:
    """Cut a sentence into clauses. Praise shows better on its own, and can then be removed without the rest."""
    clauses, start = [], 0
    for match in _CLAUSE_END.finditer(sentence):
        clause, following = sentence[start : match.end()], sentence[match.end() : match.end() + _MIN_CLAUSE_BYTES]
        if min(len(clause.encode()), len(following.encode())) >= _MIN_CLAUSE_BYTES:
            clauses.append(clause)
            start = match.end()
    return [*clauses, sentence[start:]]


def _min_characters(answer: Conversation) -> int:
    """Return the length up to which the answer's parts are joined, so that it has not many more than `_MAX_PARTS`."""
    text = answer.text
    if len(text) <= 2 * _MAX_PARTS or len(split(text)) <= _MAX_PARTS:
        return 0
    return min(MAX_CHARACTERS, len(text) // _MAX_PARTS)


def _word_pairs(text: str) -> set[tuple[str, str]]:
    return set(itertools.pairwise(regex.findall(r"\w+", text.lower())))


def _words(text: str) -> set[str]:
    """Return the words in lower case. Numbers are left out, since a tool repeats them by chance."""
    return {word.lower() for word in _WORD.findall(text) if not word.isdigit()}
