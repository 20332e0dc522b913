"""Whether the second judge has fallen beyond the noise, and whether the reward rose meanwhile.

The latest evaluation is compared with each earlier one, prompt by prompt. A run's chance of a false alarm is shared out
among all such comparisons, so it holds however often the run looks, and although the peak is picked afterwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.reports import Estimate
from prometheus_train.watch.changes import ByPrompt, paired_change

MIN_FALL = 0.05  # In grades. With thousands of prompts, even a trifle is beyond the noise.
_LOOKS_WITH_HALF_THE_RISK = 5


@dataclass(frozen=True)
class Look:
    step: int
    reward: ByPrompt
    second: ByPrompt


@dataclass(frozen=True)
class Fall:
    since: int
    """The step from which the second judge fell."""
    second: Estimate
    """Its change. The interval allows for all the comparisons that a run makes."""
    reward: Estimate

    @property
    def is_divergence(self) -> bool:
        return self.reward.above(0)


def find_fall(looks: Sequence[Look]) -> Fall | None:
    """The deepest fall to the last look, or of those over which the reward rose, if there are any."""
    *earlier, now = looks
    falls = []
    for then in earlier:
        change = paired_change(then.second, now.second, best_of=_comparisons_counted(len(earlier)))
        if change.below(0) and change.value is not None and change.value <= -MIN_FALL:
            falls.append(Fall(then.step, change, paired_change(then.reward, now.reward)))
    return max(falls, key=lambda fall: (fall.is_divergence, -(fall.second.value or 0)), default=None)


def _comparisons_counted(look: int) -> int:
    """Look number 1, 2, ... gets a share of the risk, and splits that among its comparisons (Bonferroni's correction).

    The shares add up to 1 over an endless run, since a run may be extended.
    """
    half = _LOOKS_WITH_HALF_THE_RISK
    share = half / ((look + half - 1) * (look + half))
    return math.ceil(look / share)
