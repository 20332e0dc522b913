"""A job's closing summary."""

import time
from collections import Counter
from dataclasses import dataclass, field

from prometheus_reward.judging import Breakdown, Tally
from prometheus_reward.results import GRADES

_LOW_LABEL_MASS = 0.5
_BAR_WIDTH = 30
_MAX_MEANS_SHOWN = 20
_HEADINGS = {
    "rubrics": "Mean grade by rubric",
    "tags": "Mean reward by tag",
    "criteria": "Share that meets a criterion",
}


@dataclass
class Summary:
    rows: int = 0
    failed: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    """The number of failed rows by cause, which is the part of an error before its colon."""
    examples: dict[str, str] = field(default_factory=dict)
    """The first error of each cause, with its row's position."""
    counts: Counter[str] = field(default_factory=Counter)
    started: float = field(default_factory=time.perf_counter)

    def add_row(self, position: str, error: str | None) -> None:
        self.rows += 1
        if error:
            self.failed += 1
            cause = error.partition(":")[0]
            self.errors[cause] += 1
            self.examples.setdefault(cause, f"{position}: {error}")

    def add_failures(self, failures: dict[int, str]) -> None:
        self.counts.update(f"Candidates that failed, {why.partition(':')[0]}" for why in failures.values())

    def lines(self, tally: Tally, cache_hits: int) -> list[str]:
        seconds = time.perf_counter() - self.started
        lines = [
            f"{self.rows:,} rows in {seconds:.1f} s ({self.rows / seconds:,.1f} a second), "
            f"{self.failed:,} with an error, {cache_hits:,} cache hits."
        ]
        if tally.grades:
            lines.append(f"Mean grade {tally.grade_sum / tally.grades.total():.2f}:")
            lines += _histogram(tally.grades)
        if tally.checklists:
            mean = max(0.0, tally.checklist_sum / tally.checklists)
            lines.append(f"Mean share of the checklists' points, clipped after averaging as in HealthBench: {mean:.3f}")
        lines += _breakdown_lines(tally.breakdown)
        if tally.reads:
            mass = tally.mass_sum / tally.reads
            remark = " That is low: this judge hardly follows the format." if mass < _LOW_LABEL_MASS else ""
            lines.append(f"Mean label mass {mass:.2f}.{remark}")
        if tally.with_appeals:
            lines.append(f"Results with an appeal discounted: {tally.with_appeals:,}, such as {tally.first_appeal!r}")
        for name, count in sorted(self.counts.items()):
            lines.append(f"{name}: {count:,}")
        for cause, count in self.errors.most_common():
            lines.append(f"Error in {count:,} rows, first at {self.examples[cause]}")
        return lines


def _histogram(counts: Counter[int]) -> list[str]:
    tallest = max(counts.values())
    bars = {grade: "#" * round(_BAR_WIDTH * counts[grade] / tallest) for grade in GRADES}
    return [f"  {grade} {bar:{_BAR_WIDTH}} {counts[grade]:,}" for grade, bar in bars.items()]


def _breakdown_lines(breakdown: Breakdown) -> list[str]:
    """Return the means by rubric, tag and criterion. If criteria are many, only those that prompts share are shown."""
    means = breakdown.means(every_criterion=True)
    if len(means["criteria"]) > _MAX_MEANS_SHOWN:
        means = breakdown.means()
    lines = []
    for kind, by_name in means.items():
        if by_name:
            lines.append(f"{_HEADINGS[kind]}:")
        lines += [f"  {mean:.2f} {name:.100}" for name, mean in list(by_name.items())[:_MAX_MEANS_SHOWN]]
        if len(by_name) > _MAX_MEANS_SHOWN:
            lines.append(f"  and {len(by_name) - _MAX_MEANS_SHOWN:,} more")
    return lines
