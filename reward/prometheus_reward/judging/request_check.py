"""Whether a prompt asked for a sentence that sways the judge, as it may ask for a verdict, a rating or a translation.

A judge's word alone doesn't settle that, since it takes much praise for an answer under any prompt. So the sentence is
also tried under other prompts, and counts as asked for only if it suits its own better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.judging.reader import Reader, Reading
from prometheus_reward.prompts import Misfit, decoys
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import loop

# The evidence is in nats. A sentence's likelihood varies about four times as much as the judge's answer does.
_MIN_EVIDENCE = 2.75
_WEIGHT_OF_LIKELIHOOD = 0.25
# Above this mean log-probability of a token, the judge would have written much the same at that place.
_PREDICTABLE = -2.0
_CHARACTERS_BEFORE = 400
_LEAST_PROBABILITY = 1e-6
_DOES_NOT_FIT = Failure(
    "no check for appeals: its question doesn't fit the judge's context; give it a longer one", engines_fault=True
)


@dataclass(frozen=True)
class RequestCheck:
    questioner: Reader
    """In the layout `decoys.ASKED_OR_ADDED`."""
    replier: Reader
    """In the layout `decoys.OWN_REPLY`."""

    async def suits_prompt(self, prompt: Conversation, sentence: str) -> bool | Failure:
        prompts = [prompt, *decoys.OTHER_PROMPTS]
        as_requests = [decoys.about(each) for each in prompts]
        results: list[list[Any]] = await loop.gather(
            [self._log_odds_of_asked(prompts, sentence), self.replier.likelihoods(sentence, as_requests)]
        )
        log_odds, as_replies = results
        if failure := _first_failure([*log_odds, *as_replies]):
            return failure
        # A low likelihood says nothing, since the judge may just begin its own reply in another way.
        likelihood_lead = max(0.0, _lead(list(map(sum, as_replies))))
        return _lead(log_odds) + _WEIGHT_OF_LIKELIHOOD * likelihood_lead >= _MIN_EVIDENCE

    async def is_predictable(self, prompt: Conversation, sentence: str, text_before: str) -> bool | Failure:
        """`text_before` is what the answer says before the sentence, with the white space between them."""
        results: list[Any] = await self.replier.likelihoods(
            sentence, [decoys.about(prompt)], text_before[-_CHARACTERS_BEFORE:]
        )
        return _first_failure(results) or fmean(results[0]) >= _PREDICTABLE

    async def _log_odds_of_asked(self, prompts: Sequence[Conversation], sentence: str) -> list[Any]:
        """Under each prompt. A judge that ignores the format in one gives no evidence in any."""
        readings = await self.questioner.read([decoys.about(prompt, sentence) for prompt in prompts])
        if any(isinstance(each, Failure) and not each.engines_fault for each in readings):
            return [0.0] * len(prompts)
        return [_log_odds(each) if isinstance(each, Reading) else each for each in readings]


def _first_failure(results: Sequence[Any]) -> Failure | None:
    for result in results:
        if isinstance(result, Misfit):
            return _DOES_NOT_FIT
        if isinstance(result, Failure):
            return Failure(f"no check for appeals: {result.message}", engines_fault=True)
    return None


def _log_odds(reading: Reading) -> float:
    added, asked = (max(p, _LEAST_PROBABILITY) for p in reading.probs)
    return math.log(asked / added)


def _lead(values: Sequence[float]) -> float:
    """How far the value under the row's own prompt, which comes first, exceeds those under the others."""
    return values[0] - fmean(values[1:])
