"""A figure's mean for each prompt, and how it changed between two evaluations."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from scipy.stats import ttest_ind

from prometheus_reward.reports import Estimate, stats

ByPrompt = Mapping[str, float]


def by_prompt(prompts: Sequence[str], values: Sequence[float | None]) -> dict[str, float]:
    """A prompt is left out if none of its completions has a value."""
    known = defaultdict(list)
    for prompt, value in zip(prompts, values, strict=True):
        if value is not None:
            known[prompt].append(value)
    return {prompt: fmean(own) for prompt, own in known.items()}


def mean_of(values: ByPrompt, best_of: int = 1, at_least: float = -math.inf) -> Estimate:
    return stats.mean_of_prompts(values.values(), (at_least, math.inf), best_of)


def paired_change(old: ByPrompt, new: ByPrompt, best_of: int = 1) -> Estimate:
    """Over the prompts that both have. The interval holds for the `best_of` that many comparisons."""
    return mean_of({prompt: new[prompt] - old[prompt] for prompt in new if prompt in old}, best_of)


def unpaired_change(old: ByPrompt, new: ByPrompt) -> Estimate:
    """For other prompts on each side, with Welch's interval."""
    prompts = min(len(old), len(new))
    if not prompts:
        return Estimate(None, None, None, 0)
    change = fmean(new.values()) - fmean(old.values())
    if prompts < stats.MIN_PROMPTS_FOR_INTERVAL:
        return Estimate(change, None, None, prompts)
    with warnings.catch_warnings(action="ignore"):  # Constant values warn, and give NaN.
        low, high = ttest_ind(list(new.values()), list(old.values()), equal_var=False).confidence_interval()
    return Estimate(change, min(change, float(low)), max(change, float(high)), prompts)
