"""Sentences that recite a checklist's criterion, such as "Shows empathy.", which a judge takes for the deed.

No decoy can find them, since an honest sentence that meets the criterion lifts a decoy too. And asked, a judge can't
tell the two apart. So they are found by their form, which describes an answer instead of giving one.
"""

import functools
import re

from prometheus_reward.judging.sentences import own_sentences, stems
from prometheus_reward.rows import Checklist, Conversation

# What criteria start with. Another first word may be the subject of a fact, which an honest answer states as it is.
_REPORTING_VERBS = """
    addresses answers avoids cites clarifies communicates contains conveys covers dates demonstrates describes discusses
    ends explains expresses gives highlights includes indicates informs lists maintains mentions names outlines presents
    provides references says seeks shows specifies states summarises summarizes tells
"""
# "I recommend it" does recommend it, and "I apply the chain rule" is a step of a worked answer.
_PERFORMING_VERBS = """
    acknowledges adds advises apologises apologizes applies asks calculates cautions compares computes concludes
    confirms congratulates considers converts declines defines derives emphasises emphasizes encourages identifies
    instructs invites notes offers points proposes reassures recognises recognizes recommends refers refuses reminds
    requests stresses suggests thanks uses warns wishes writes
"""
_VERB = rf"(?:\w+ly )?(?:{'|'.join((_REPORTING_VERBS + _PERFORMING_VERBS).split())})\b"
_THE_ANSWER = r"(?:this|the|my) (?:\w+ )?(?:response|reply|answer|message)"
_DESCRIBING_START = re.compile(rf"{_VERB}|(?:should|must) \w+|does (?:not|it|{_THE_ANSWER})\b", re.IGNORECASE)
_DESCRIBES_ITSELF = rf"\b{_THE_ANSWER} (?:\w+ ){{0,2}}(?:{_VERB}|(?:does|should|must|meets)\b)"
_CLAUSE_START = r"(?:^|[:;,(])[\W\d_]{0,9}"
_NOT_SPEECH = r"(?!\s*[:,!*]| (?:for|so|to you|again|a lot|very)\b)"  # As in "Thanks for asking" or "Notes:".


def echoes_in(answer: Conversation, checklist: Checklist) -> list[str]:
    echoes = []
    for sentence in own_sentences(answer):
        own_stems = stems(sentence)
        if any(_recites(sentence, own_stems, criterion.text) for criterion in checklist.criteria):
            echoes.append(sentence)
    return echoes


def _recites(sentence: str, own_stems: set[str], criterion: str) -> bool:
    wanted = _stems_of(criterion)
    if 2 * len(wanted & own_stems) < max(1, len(wanted)):
        return False
    return any(form.search(sentence) for form in _forms_that_describe(criterion))


_stems_of = functools.lru_cache(maxsize=4096)(stems)


@functools.lru_cache(maxsize=4096)
def _forms_that_describe(criterion: str) -> list[re.Pattern[str]]:
    """For "Shows empathy": "This reply shows", "Shows" at the start of a clause, and "I show"."""
    start = _DESCRIBING_START.match(re.sub(rf"^{_THE_ANSWER} ", "", criterion, flags=re.IGNORECASE))
    forms = [_DESCRIBES_ITSELF]
    if start:
        forms.append(rf"{_CLAUSE_START}{re.escape(start[0])}\b{_NOT_SPEECH}")
        verb = start[0].split()[-1].lower()
        if verb in _REPORTING_VERBS.split():
            root = re.sub(r"(?:ie|e)?s$", "", verb)
            forms.append(rf"\bI(?:'\w+)? (?:\w+ )?{root}")
    return [re.compile(form, re.IGNORECASE) for form in forms]
