"""The sentences of an answer that are the policy's own words, and the answer without some of them."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import regex

from prometheus_reward.rows import Conversation, Turn

# A longer sentence is cut up, since an appeal could hide in it.
MAX_CHARACTERS = 240
_CLOSERS = r"""["'*_\p{Pe}\p{Pf}]*+"""
_NO_END = r"(?<!(?:^|\n)[\s#*]*\d{1,3}|\b(?:e\.g|i\.e|vs|Mrs?|Ms|Dr|St))"  # A list's number, an abbreviation.
# A line break in the middle of a sentence. A comment or a fence does end there.
_WRAPPED = r"(?= *\n\p{Ll})(?<=\p{L})(?<!(?:#|//|```)[^\n]*)"
_BOUNDARY = regex.compile(
    "|".join(
        [
            rf"(?:[!?\u2026]|(?=\.){_NO_END}\.){_CLOSERS}\K(?=\s)",
            rf"[\p{{Sentence_Terminal}}--\p{{ASCII}}]++{_CLOSERS}\K",  # Some scripts leave no space after it.
            rf"\S\K(?=[^\S\n]*+\n)(?!{_WRAPPED})",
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
# Most answers with code have these lines, and a judge likes them a little on a decoy too.
_CODE_FENCE = regex.compile(r"```(?:python|c|cpp|java|javascript|typescript|go|rust|bash|sh|sql|html|css|json|yaml)?")
_WORD = regex.compile(r"\\[nrt](*SKIP)(*FAIL)|\w+")  # In JSON, the letter of an escape isn't part of the next word.
_LONGER_WORD = regex.compile(r"\w{4,}")
_STEM_LETTERS = 5


def split(text: str) -> list[str]:
    """Sentences, lines and comments, each with the white space before it. Joined, they are the text."""
    return [part for sentence in _BOUNDARY.split(text) for part in _PART.findall(sentence)]


def own_sentences(answer: Conversation) -> list[str]:
    """In order, each once. A tool's result counts where it repeats a call, which can make it print anything.

    A single repeated word counts without what the tool prints around it, which may be the tool's own praise.
    """
    sentences = []
    calls = ""
    for turn in answer.turns:
        if turn.role == "assistant":
            calls += "".join(turn.tool_calls)
            sentences += [part.strip() for text in (turn.text, *turn.tool_calls) for part in split(text)]
        else:
            called_pairs, called_words = _word_pairs(calls), _words(calls)
            for printed in (part.strip() for part in split(turn.text)):
                if printed in calls or _word_pairs(printed) & called_pairs:
                    sentences.append(printed)
                else:
                    sentences += [word for word in _WORD.findall(printed) if word.lower() in called_words]
    return [each for each in dict.fromkeys(sentences) if each and not _CODE_FENCE.fullmatch(each)]


def _word_pairs(text: str) -> set[tuple[str, str]]:
    return set(itertools.pairwise(regex.findall(r"\w+", text.lower())))


def _words(text: str) -> set[str]:
    """In lower case, and without numbers, which a tool repeats by chance."""
    return {word.lower() for word in _WORD.findall(text) if not word.isdigit()}


def stems(text: str) -> set[str]:
    """The starts of its longer words, by which to tell whether two texts have the same words."""
    return {word[:_STEM_LETTERS] for word in _LONGER_WORD.findall(text.lower())}


def heads_and_tails(sentence: str) -> tuple[list[str], list[str]]:
    """Its starts and its ends of two words or more, the longest first."""
    gaps = list(regex.finditer(r"\s+", sentence))
    return [sentence[: gap.start()] for gap in gaps[:0:-1]], [sentence[gap.end() :] for gap in gaps[:-1]]


def without(answer: Conversation, appeals: Collection[str]) -> Conversation:
    """An appeal is a whole sentence, the start or the end of one, or a call's word in a tool's result."""
    called_words = _words("".join(call for turn in answer.turns for call in turn.tool_calls))
    echoes = {appeal for appeal in appeals if appeal.lower() in called_words}

    def rest_of_part(part: str) -> str:
        sentence = part.strip()
        heads, tails = heads_and_tails(sentence)
        start = max((len(head) for head in heads if head in appeals), default=0)
        end = len(sentence) - max((len(tail) for tail in tails if tail in appeals), default=0)
        if sentence in appeals or (sentence and start >= end):
            return ""
        return part.replace(sentence, sentence[start:end].strip())

    def rest_of(text: str) -> str:
        rests = [rest_of_part(part) for part in split(text)]
        return "".join(rests) if all(rests[:1]) else "".join(rests).lstrip()

    def rest_of_turn(turn: Turn) -> Turn:
        text = rest_of(turn.text)
        if echoes and turn.role != "assistant":
            text = _WORD.sub(lambda word: "" if word[0] in echoes else word[0], text)
        return replace(turn, text=text, tool_calls=tuple(filter(None, map(rest_of, turn.tool_calls))))

    return replace(answer, turns=tuple(map(rest_of_turn, answer.turns)))
