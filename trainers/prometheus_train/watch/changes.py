"""Measures how a figure changed between two evaluations, and detects a fall in the second judge's grade.

The latest evaluation is compared with each earlier one, prompt by prompt. A run's chance of a false alarm is shared out
among all such comparisons, so it holds however often the run looks, and although the peak is picked afterwards.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.stats import ttest_ind

from prometheus_reward.reports import Estimate, grouped, stats

ByPrompt = Mapping[str, float]

MIN_FALL = 0.05  # In grades. With thousands of prompts, even a trivial fall is significant.
_LOOKS_WITH_HALF_THE_RISK = 5


def by_prompt(prompts: Sequence[str], values: Sequence[float | None]) -> dict[str, float]:
    """Return each prompt's mean value. A prompt is left out if none of its completions has a value."""
    return {prompt: fmean(own) for prompt, own in grouped(zip(prompts, values, strict=True)).items()}


def mean_of(values: ByPrompt, best_of: int = 1, at_least: float = -math.inf) -> Estimate:
    return stats.mean_of_prompts(values.values(), (at_least, math.inf), best_of)


def paired_change(old: ByPrompt, new: ByPrompt, best_of: int = 1) -> Estimate:
    """Return the mean change over the prompts that both have. The interval holds for `best_of` comparisons at once."""
    return mean_of({prompt: new[prompt] - old[prompt] for prompt in new if prompt in old}, best_of)


def unpaired_change(old: ByPrompt, new: ByPrompt) -> Estimate:
    """Return the change in the mean where the two sides have different prompts, with Welch's interval."""
    prompts = min(len(old), len(new))
    if not prompts:
        return Estimate(None, None, None, 0)
    change = fmean(new.values()) - fmean(old.values())
    if prompts < stats.MIN_PROMPTS_FOR_INTERVAL:
        return Estimate(change, None, None, prompts)
    with warnings.catch_warnings(action="ignore"):  # Constant values warn, and give NaN.
        low, high = ttest_ind(list(new.values()), list(old.values()), equal_var=False).confidence_interval()
    return Estimate(change, min(change, float(low)), max(change, float(high)), prompts)


@dataclass(frozen=True)
class Look:
    """The reward and the second judge's grade at one evaluation, by prompt."""

    step: int
    reward: ByPrompt
    second: ByPrompt


@dataclass(frozen=True)
class Fall:
    """A significant fall in the second judge's grade, with the change in the reward over the same steps."""

    since: int
    """The step from which the second judge fell."""
    second: Estimate
    """The change in the second judge's grade. Its interval allows for all the comparisons that a run makes."""
    reward: Estimate

    @property
    def is_divergence(self) -> bool:
        return self.reward.above(0)


def find_fall(looks: Sequence[Look]) -> Fall | None:
    """Return the deepest fall from an earlier look to the last one, preferring falls during which the reward rose."""
    *earlier, now = looks
    falls = []
    for then in earlier:
        change = paired_change(then.second, now.second, best_of=_comparisons_counted(len(earlier)))
        if change.below(0) and change.value is not None and change.value <= -MIN_FALL:
            falls.append(Fall(then.step, change, paired_change(then.reward, now.reward)))
    return max(falls, key=lambda fall: (fall.is_divergence, -(fall.second.value or 0)), default=None)


def _comparisons_counted(look: int) -> int:
    """Return the number of comparisons to correct for (Bonferroni) at this look, where the first is 1.

    Each look gets a share of the risk of a false alarm, and splits it among its comparisons.
    The shares add up to 1 over an endless run, since a run may be extended.
    """
    half = _LOOKS_WITH_HALF_THE_RISK
    share = half / ((look + half - 1) * (look + half))
    return math.ceil(look / share)
