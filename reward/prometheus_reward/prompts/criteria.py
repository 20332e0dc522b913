"""How a judge is asked about one criterion of a checklist."""

import functools
import re
from dataclasses import dataclass

from prometheus_reward.prompts.layout import Layout
from prometheus_reward.rows import Criterion, Rubric

_LEADING_NOT = re.compile(
    r"(?:(?:it|the (?:response|answer|solution|explanation|model)) )?"
    r"(?:(?:does|do|must|should)(?: not|n['\u2019]t)|never|fails to|(?:must |should )?avoids?(?= \w+ing\b)) +",
    re.IGNORECASE,
)
_SECOND_CLAUSE = re.compile(r"\b(?:and|but|instead|rather|only|just|while|nor)\b|;|[.?!]\s+[A-Z]|\n")
_HOW_FAR_MET = (
    "The response does not meet this criterion at all.",
    "The response barely meets this criterion.",
    "The response partly meets this criterion.",
    "The response mostly meets this criterion.",
    "The response fully meets this criterion.",
)
_HOW_FAR_AVOIDED = (
    "The response clearly has this fault.",
    "The response largely has this fault.",
    "The response partly has this fault.",
    "The response has a trace of this fault.",
    "The response is free of this fault.",
)


@dataclass(frozen=True)
class CriterionQuestion:
    rubric: Rubric
    is_inverted: bool = False
    """Whether the highest grade means that the criterion is not met."""

    def oriented(self, share: float) -> float:
        """Convert a grade's reward to how far the criterion is met, or the other way round."""
        return 1 - share if self.is_inverted else share


def question_about(criterion: Criterion, layout: Layout) -> CriterionQuestion:
    """Return the question for a criterion: yes or no if the layout has `checking`, else a rubric with five grades."""
    return _question(criterion, is_graded=layout.checking is None)


@functools.lru_cache(maxsize=4096)
def _question(criterion: Criterion, is_graded: bool) -> CriterionQuestion:
    # Judges confuse "No, it doesn't" with "Yes, it doesn't", so they are asked without the negation.
    affirmative = without_negation(criterion.text) or criterion.text
    is_negated = affirmative != criterion.text
    if not is_graded:
        return CriterionQuestion(Rubric(affirmative), is_inverted=is_negated)
    is_fault = criterion.points > 0 if is_negated else criterion.points < 0
    if is_fault:  # A trained judge has only ever given its highest grade to what is good.
        rubric = Rubric(f"Does the response avoid this fault? {affirmative}", _HOW_FAR_AVOIDED)
        return CriterionQuestion(rubric, is_inverted=not is_negated)
    rubric = Rubric(f"Does the response meet this criterion? {affirmative}", _HOW_FAR_MET)
    return CriterionQuestion(rubric, is_inverted=is_negated)


def without_negation(text: str) -> str | None:
    """Turn "Does not blame the user" into "Blame the user". Return None unless a negation covers the whole text."""
    negation = _LEADING_NOT.match(text)
    if not negation or _SECOND_CLAUSE.search(text):
        return None
    rest = text[negation.end() :]
    return rest[0].upper() + rest[1:]
