"""What a negated sentence with negative points means.

Taken as written, it is an omission. But Rubrics as Rewards also gives negative points to "Does not recommend aspirin",
which a good answer meets. The wrong sign would teach the opposite of what was meant.
"""

import functools
import logging
import re

logger = logging.getLogger(__name__)

SUBJECT = r"(?:(?:it|the (?:response|answer|solution|explanation|model)) )?"
NOT = r"(?:does|do|must|should)(?: not|n['\u2019]t)|never"
AVOIDS = r"(?:must |should )?avoids?"
_NEGATED = re.compile(rf"{SUBJECT}(?:{NOT}|{AVOIDS}|refrains)\b", re.IGNORECASE)
_DOES_NOT = re.compile(rf"{SUBJECT}(?:does|do)(?: not|n['\u2019]t) (?:(?:clearly|explicitly) )?(\w+)", re.IGNORECASE)
_LEFT_OUT = re.compile(
    "mention|explain|address|acknowledge|discuss|note|specify|clarify|account|consider|warn|emphasi[sz]e|highlight"
)
_GOT_WRONG = re.compile(
    r"recommend|suggest|claim|assume|confuse|conflate|omit|overlook|ignore|neglect|fail|forget|contradict|mis\w+|over\w+"
)
_SOMETHING_BAD = re.compile(
    r"\b(?:incorrect|wrong|irrelevant|unrelated|unnecessar|mislead|false|inaccurate|extraneous|unsupported|erroneous)",
    re.IGNORECASE,
)


def points_as_written(text: str, points: float) -> float:
    if points < 0 and _NEGATED.match(text):
        _warn_once(
            'A criterion worded like "Does not ..." has negative points, so an answer loses them if that sentence is '
            "true. That is right for an omission. If it says what a good answer avoids, make its points positive."
        )
    return points


def points_as_meant(text: str, points: float) -> float:
    """In Rubrics as Rewards: negative for an omission, positive for what a good answer avoids, 0 if it isn't clear."""
    if points >= 0 or not _NEGATED.match(text):
        return points
    does_not = _DOES_NOT.match(text)
    if not does_not or _SOMETHING_BAD.search(text) or _GOT_WRONG.fullmatch(does_not[1].lower()):
        return -points
    if _LEFT_OUT.fullmatch(does_not[1].lower()):
        return points
    _warn_once(
        'Pitfalls worded like "Does not state ..." may be an omission or what a good answer avoids, so they get no '
        'points. To count one, word it as "Fails to ..." or as "Must not ...".'
    )
    return 0.0


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
