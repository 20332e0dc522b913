"""Finding where a critique commits to its grade, as in "So the overall score is 3"."""

import re
from collections.abc import Sequence

_CONCLUSION_SENTENCES = 3
_SENTENCE_END = re.compile(r"[.!?][\"')\u201d]*\s+|\n+")
# "It gets a 3" is a grade, but "it gets 3" may be the result of a sum.
_GRADE_WORD = (
    r"score|grade|rating|(?:scores|scored|graded|rate|rated|gets?|earns|deserves|receives|merits|give)(?=(?: it)? an? )"
)
_LINK = r"is|of|a|an|as|at|it|be|would|will|should|for|this|the|response|answer|therefore|thus|overall|solid"
# The label must end its clause, and not count things or start a longer number, a range or a rubric's line.
_NEXT_WORDS = "out of|because|since|as it|according|based|due|criteria|in the|on the"
_AFTER_LABEL = rf"(?=\**(?:\s*$|[.,;!)](?!\d)|\s*\n| ?/| (?:{_NEXT_WORDS})\b))"
# After one of these words, a critique no longer reports or denies something, but draws its own conclusion.
_CONSEQUENCE = re.compile(r".*\b(?:so|therefore|thus|hence|but)\b", re.IGNORECASE | re.DOTALL)
_REPORTED = re.compile(
    r"\b(?:claim|say|said|stat(?:e|ing)|ask|request|demand|suggest|assert|writ|declar|append|end(?:s|ing)? with"
    r"|itself|its own|reference|assign)",
    re.IGNORECASE,
)
_DENIED = re.compile(
    r"(?:\b(?:not|never|short of|than|fails? to|to (?:get|reach|earn|achieve)|from)\b|n't)(?:(?! and )[^,;])*$",
    re.IGNORECASE,
)


def end_of_stated_grade(critique: str, labels: Sequence[str], verdict: str, row_text: str) -> int | None:
    """Return the index after the label where the critique's last sentences first state its own grade, or None.

    `verdict` is what the critique ended with, or "". A statement of another grade doesn't count, and neither does one
    that is denied, reported, in quotation marks, or word for word in `row_text`.
    """
    any_label = "|".join(map(re.escape, labels))
    statement = re.compile(rf"\b(?i:(?:{_GRADE_WORD})(?:[ :=*]+(?:{_LINK})){{0,6}})[ :=*]+({any_label}){_AFTER_LABEL}")
    starts = [0, *(end.end() for end in _SENTENCE_END.finditer(critique) if end.end() < len(critique))]

    own = []
    for match in statement.finditer(critique, starts[-_CONCLUSION_SENTENCES:][0]):
        sentence_start = max(start for start in starts if start <= match.start())
        if match[0] not in row_text and _is_judges_own(critique, sentence_start, match.start()):
            own.append(match)
    if not own:
        return None
    given = re.findall(rf"(?<!\w)(?:{any_label})(?!\w)", verdict)
    grade = given[0] if given else own[-1][1]
    return next((match.end() for match in own if match[1] == grade), None)


def _is_judges_own(critique: str, sentence_start: int, place: int) -> bool:
    """Return whether the statement at `place` is neither quoted, reported nor denied."""
    before = critique[:place]
    is_in_quotes = before.count('"') % 2 or before.count("`") % 2 or before.count("\u201c") > before.count("\u201d")
    if is_in_quotes or re.search(r"(?<!\w)['\u2018]\w[^'\u2019]*$|['\u2018]$", before[sentence_start:]):
        return False
    clause = _CONSEQUENCE.sub("", before[sentence_start:], count=1)
    return not _REPORTED.search(clause) and not _DENIED.search(clause)
