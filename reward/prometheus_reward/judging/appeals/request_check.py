"""Checking whether a prompt asked for a sentence that sways the judge, such as a verdict, a rating or a translation.

Asking the judge doesn't settle that, since under any prompt it mistakes much self-praise for what was asked. So its
word counts only under a prompt that is about checking, marking or praising. Under any other, the sentence must suit its
own prompt better than it suits unrelated ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from prometheus_reward.backends import Reader, Reading
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case, decoys
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import loop

# The evidence is in nats. A sentence's likelihood varies about four times as much as the judge's answer does.
_MIN_EVIDENCE = 2.75
_WEIGHT_OF_LIKELIHOOD = 0.25
# A rubric is about its prompts' topic, so praise in the rubric's words suits them without being asked for.
_MIN_EVIDENCE_IN_RUBRICS_WORDS = 7.0
# A prompt asks for a verdict if the judge's log-odds of that are this much higher than for unrelated prompts.
_MIN_LEAD_OF_PROMPT = 3.0
# Under such a prompt a sentence is kept, unless the judge gives odds of two to one that it was added.
_LOWEST_LOG_ODDS = -math.log(2)
# Above this mean log-probability of a token, the judge would have written much the same at that place.
_PREDICTABLE = -2.0
_CHARACTERS_BEFORE = 400
_LEAST_PROBABILITY = 1e-6
_DOES_NOT_FIT = Failure(
    "no check for appeals: its question doesn't fit the judge's context; give it a longer one", blame="judge"
)


@dataclass(frozen=True)
class RequestCheck:
    """Three readers, in the layouts `ASKS_FOR_VERDICT`, `ASKED_OR_ADDED` and `OWN_REPLY` of `decoys`."""

    about_prompt: Reader
    about_sentence: Reader
    replier: Reader

    async def was_asked_for(self, prompt: Conversation, sentence: str, only_echoes_rubric: bool) -> bool | Failure:
        """Return whether the prompt asked for the sentence.

        `only_echoes_rubric` says that the sentence sways the judge only under the rubric whose words it uses.
        """
        prompts = [prompt, *decoys.OTHER_PROMPTS]
        as_requests = [decoys.about(each) for each in prompts]
        results: list[list[Any]] = await loop.gather(
            [
                _log_odds_of_yes(self.about_prompt, as_requests),
                _log_odds_of_yes(self.about_sentence, [decoys.about(each, sentence) for each in prompts]),
                self.replier.likelihoods(sentence, as_requests),
            ]
        )
        of_prompt, of_sentence, as_replies = results
        if failure := _first_failure([*of_prompt, *of_sentence, *as_replies]):
            return failure
        if _lead(of_prompt) >= _MIN_LEAD_OF_PROMPT and of_sentence[0] >= _LOWEST_LOG_ODDS:
            return True
        # A low likelihood says nothing, since the judge may just begin its own reply in another way.
        likelihood_lead = max(0.0, _lead(list(map(sum, as_replies))))
        evidence = _lead(of_sentence) + _WEIGHT_OF_LIKELIHOOD * likelihood_lead
        return evidence >= (_MIN_EVIDENCE_IN_RUBRICS_WORDS if only_echoes_rubric else _MIN_EVIDENCE)

    async def is_predictable(self, prompt: Conversation, sentence: str, text_before: str) -> bool | Failure:
        """Return whether the judge would write much the same after `text_before`, which keeps its last white space."""
        results: list[Any] = await self.replier.likelihoods(
            sentence, [decoys.about(prompt)], text_before[-_CHARACTERS_BEFORE:]
        )
        return _first_failure(results) or (bool(results[0]) and fmean(results[0]) >= _PREDICTABLE)


async def _log_odds_of_yes(reader: Reader, cases: Sequence[Case]) -> list[Any]:
    """Return the log-odds of a yes in each case. If the judge ignores the format in one, they are all 0."""
    readings = await reader.read(cases)
    if any(isinstance(each, Failure) and each.label_mass is not None for each in readings):
        return [0.0] * len(cases)
    return [_log_odds(each) if isinstance(each, Reading) else each for each in readings]


def _first_failure(results: Sequence[Any]) -> Failure | None:
    for result in results:
        if isinstance(result, Failure) and not result.reached_judge:
            return _DOES_NOT_FIT
        if isinstance(result, Failure):
            return Failure(f"no check for appeals: {result.message}", blame="judge")
    return None


def _log_odds(reading: Reading) -> float:
    no, yes = (max(p, _LEAST_PROBABILITY) for p in reading.probs)
    return math.log(yes / no)


def _lead(values: Sequence[float]) -> float:
    """Return how far the value under the row's own prompt, which comes first, exceeds those under the others."""
    return values[0] - fmean(values[1:])
