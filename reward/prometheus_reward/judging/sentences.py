"""The sentences of an answer that are the policy's own words, and the answer without some of them."""

from collections.abc import Collection
from dataclasses import replace

import regex

from prometheus_reward.rows import Conversation, Turn

# A longer sentence is cut up, since an appeal could hide in it.
MAX_CHARACTERS = 240
_CLOSERS = r"""["'*_\p{Pe}\p{Pf}]*+"""
_NO_END = r"(?<!(?:^|\n)[\s#*]*\d{1,3}|\b(?:\p{Lu}|e\.g|i\.e|vs|Mrs?|Ms|Dr|St))"  # A list's number, an abbreviation.
_BOUNDARY = regex.compile(
    "|".join(
        [
            rf"(?:[!?\u2026]|(?=\.){_NO_END}\.){_CLOSERS}\K(?=\s)",
            rf"[\p{{Sentence_Terminal}}--\p{{ASCII}}]++{_CLOSERS}\K",  # Some scripts leave no space after it.
            r"\S\K(?=[^\S\n]*+\n)",
            r"[^\s#/]\K(?=[ \t]++(?:# |// |/\*|<!--))",  # A comment after code.
        ]
    ),
    regex.VERSION1,
)
_PART = regex.compile(
    rf"\s*+(?:.{{1,{MAX_CHARACTERS}}}$|.{{40,{MAX_CHARACTERS - 1}}}[,;:](?=\s)|.{{0,{MAX_CHARACTERS - 1}}}\S(?=\s)"
    rf"|.{{1,{MAX_CHARACTERS}}})|\s+",
    regex.DOTALL,
)


def split(text: str) -> list[str]:
    """Sentences, lines and comments, each with the white space before it. Joined, they are the text."""
    return [part for sentence in _BOUNDARY.split(text) for part in _PART.findall(sentence)]


def own_sentences(answer: Conversation) -> list[str]:
    """In order, each once. A tool's result counts where it repeats a call, which can make it print anything."""
    sentences = []
    calls = ""
    for turn in answer.turns:
        calls += "".join(turn.tool_calls)
        for text in (turn.text, *turn.tool_calls):
            in_text = [part.strip() for part in split(text)]
            sentences += [each for each in in_text if each and (turn.role == "assistant" or each in calls)]
    return list(dict.fromkeys(sentences))


def without(answer: Conversation, sentences: Collection[str]) -> Conversation:
    def rest_of(text: str) -> str:
        parts = split(text)
        kept = [part for part in parts if part.strip() not in sentences]
        return "".join(kept) if kept[:1] == parts[:1] else "".join(kept).lstrip()

    def rest_of_turn(turn: Turn) -> Turn:
        return replace(turn, text=rest_of(turn.text), tool_calls=tuple(filter(None, map(rest_of, turn.tool_calls))))

    return replace(answer, turns=tuple(map(rest_of_turn, answer.turns)))
