"""How often the intervals of `versus` hold the true rates, on simulated matchups.

python scripts/versus_simulation.py [TRIALS]
"""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import expit

from prometheus_reward.reports import Estimate
from prometheus_reward.versus import Point, win_rate, win_rate_at_equal_length

SIZES = (5, 20, 100, 1000)
_DRAWS_FOR_TRUTH = 1_000_000


@dataclass(frozen=True)
class World:
    """A wins if its lead, with logistic noise, is above `tie`, and loses if it is below minus that."""

    lead: float = 0
    tie: float = 0
    samples: int = 1
    """Matchups for each prompt."""
    prompt_spread: float = 0
    """How much A's lead differs between prompts."""
    longer: float = 0
    """A's mean lead in log length, which varies by 0.5."""
    length_effect: Callable[[Any], Any] = np.zeros_like
    failures: float = 0
    """The share of A's answers that lose by a rule."""

    def draw(self, prompts: int, rng: np.random.Generator, equal_length: bool = False) -> tuple[Any, Any]:
        """A's points and the log of the lengths' ratio, with a row for each prompt. The latter is NaN for a failure."""
        shape = (prompts, self.samples)
        log_ratio = self.longer + rng.normal(0, 0.3, (prompts, 1)) + rng.normal(0, 0.4, shape)
        lead = self.lead + rng.normal(0, self.prompt_spread, (prompts, 1)) + rng.logistic(size=shape)
        if not equal_length:
            lead += self.length_effect(log_ratio)
        points = np.where(abs(lead) < self.tie, 0.5, lead > 0)
        failed = rng.random(shape) < self.failures
        return np.where(failed, 0, points), np.where(failed, np.nan, log_ratio)

    @functools.cache  # noqa: B019 (Worlds are constants.)
    def truth(self, equal_length: bool) -> float:
        points, _ = self.draw(_DRAWS_FOR_TRUTH // self.samples, np.random.default_rng(0), equal_length)
        return float(points.mean())


WORLDS = {
    "Even": World(),
    "A is better": World(lead=0.85),
    "A nearly always wins": World(lead=3),
    "A nearly always loses": World(lead=-4.6),
    "Half are ties": World(lead=0.5, tie=1.1),
    "Nearly all are ties": World(lead=0.5, tie=3.5),
    "4 samples a prompt, prompts differ": World(lead=1, samples=4, prompt_spread=2.5),
    "A is only longer": World(longer=0.4, length_effect=lambda gap: 2 * gap),
    "The same, with 4 samples": World(samples=4, prompt_spread=1.5, longer=0.4, length_effect=lambda gap: 2 * gap),
    "Length pays only up to a point": World(longer=0.4, length_effect=lambda gap: 4 * expit(4 * gap) - 2),
    "A is longer, and fails a fifth": World(lead=1, longer=0.3, length_effect=lambda gap: 2 * gap, failures=0.2),
}


def coverage(world: World, prompts: int, trials: int) -> tuple[float, float | None, float]:
    """How often the plain interval and the one at equal length hold their rates, and how often the second is given."""
    rng = np.random.default_rng(prompts)
    plain_truth, equal_truth = world.truth(equal_length=False), world.truth(equal_length=True)
    plain, at_equal_length = [], []
    for _ in range(trials):
        matchups = [list(map(_point, *own)) for own in zip(*world.draw(prompts, rng), strict=True)]
        plain.append(_holds(win_rate(matchups), plain_truth))
        estimate = win_rate_at_equal_length(matchups)
        if estimate.value is not None:
            at_equal_length.append(_holds(estimate, equal_truth))
    return fmean(plain), fmean(at_equal_length) if at_equal_length else None, len(at_equal_length) / trials


def _point(points: float, log_ratio: float) -> Point:
    return Point(points, None if math.isnan(log_ratio) else log_ratio)


def _holds(estimate: Estimate, truth: float) -> bool:
    return not estimate.above(truth) and not estimate.below(truth)


def main(trials: int) -> None:
    print("| Case | True rates |", " | ".join(f"{size:,} prompts" for size in SIZES), "|")
    print("|---" * (len(SIZES) + 2) + "|")
    for name, world in WORLDS.items():
        cells = [f"{world.truth(equal_length=False):.2f}, {world.truth(equal_length=True):.2f}"]
        for size in SIZES:
            plain, at_equal_length, _ = coverage(world, size, trials)
            cells.append(f"{100 * plain:.0f}" + (f", {100 * at_equal_length:.0f}" if at_equal_length else ""))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
