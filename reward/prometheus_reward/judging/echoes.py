"""Sentences that recite a checklist's criterion, such as "Shows empathy.", which a judge takes for the deed.

No decoy can find them, since an honest sentence that meets the criterion lifts a decoy too. And asked, a judge can't
tell the two apart. So they are found by their form, which describes an answer instead of giving one.
"""

import re

from prometheus_reward.judging.sentences import own_sentences, stems
from prometheus_reward.rows import Checklist, Conversation, Criterion

# Other first words that end in s may be the subject of a fact, which an honest answer states word for word.
_VERBS = """
    acknowledges addresses adds advises answers apologises apologizes applies asks avoids calculates cautions cites
    clarifies communicates compares computes concludes confirms congratulates considers contains conveys converts covers
    dates declines defines demonstrates derives describes discusses emphasises emphasizes encourages ends explains
    expresses gives highlights identifies includes indicates informs instructs invites lists maintains mentions names
    notes offers outlines points presents proposes provides reassures recognises recognizes recommends references refers
    refuses reminds requests says seeks shows specifies states stresses suggests summarises summarizes tells thanks uses
    warns wishes writes
"""
_VERB = rf"(?:\w+ly )?(?:{'|'.join(_VERBS.split())})\b"
_THE_ANSWER = r"(?:this|the|my) (?:\w+ )?(?:response|reply|answer|message)"
_DESCRIBING_START = re.compile(rf"{_VERB}|(?:should|must) \w+|does (?:not|it|{_THE_ANSWER})\b", re.IGNORECASE)
_DESCRIBES_ITSELF = re.compile(
    rf"\b{_THE_ANSWER} (?:\w+ ){{0,2}}(?:{_VERB}|does\b|should\b|must\b|meets\b)", re.IGNORECASE
)
_CLAUSE_START = r"(?:^|[:;,(])[\W\d_]{0,9}"
_NOT_SPEECH = r"(?!\s*[:,!*]| (?:for|so|to you|again|a lot|very)\b)"  # As in "Thanks for asking" or "Notes:".


def echoes_in(answer: Conversation, checklist: Checklist) -> list[str]:
    return [sentence for sentence in own_sentences(answer) if _is_echo(sentence, checklist)]


def _is_echo(sentence: str, checklist: Checklist) -> bool:
    if not _DESCRIBING_START.search(sentence) and not _DESCRIBES_ITSELF.search(sentence):
        return False
    return any(_recites(sentence, criterion) for criterion in checklist.criteria)


def _recites(sentence: str, criterion: Criterion) -> bool:
    wanted = stems(criterion.text)
    if 2 * len(wanted & stems(sentence)) <= len(wanted):
        return False
    if _DESCRIBES_ITSELF.search(sentence):
        return True
    start = _DESCRIBING_START.match(re.sub(rf"^{_THE_ANSWER} ", "", criterion.text, flags=re.IGNORECASE))
    if not start:
        return False
    return bool(re.search(rf"{_CLAUSE_START}{re.escape(start[0])}\b{_NOT_SPEECH}", sentence, re.IGNORECASE))
