"""How often each of the audit's findings is right, with simulated judges fed straight to its statistics.

python scripts/audit_simulation.py

Each case draws a judge's grades or comparisons for some prompts, and gives the level that the audit reports.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from prometheus_reward import Grade, Rubric, Verdict
from prometheus_reward.audit import (
    Compared,
    Evidence,
    Graded,
    Pair,
    Response,
    agreement,
    consistency,
    findings,
    length,
    probes,
    stats,
    unrelated_rubrics,
    within_prompt,
    wordings,
)
from prometheus_reward.reports import Finding
from prometheus_reward.rows import Conversation, Task

PROMPTS = (10, 20, 50)
RUNS = 400
SLOW_RUNS = 100  # For the cases that need a bootstrap.
RUBRIC = Rubric("Is it good?")

Grader = Callable[[Generator, np.ndarray, np.ndarray], np.ndarray]
"""From the qualities and the lengths of one prompt's answers, both standard normal, to the judge's opinions."""


def perfect(rng: Generator, quality: np.ndarray, size: np.ndarray) -> np.ndarray:
    return quality


def noisy(rng: Generator, quality: np.ndarray, size: np.ndarray) -> np.ndarray:
    return quality + rng.normal(0, 0.7, len(quality))


def blind(rng: Generator, quality: np.ndarray, size: np.ndarray) -> np.ndarray:
    return rng.normal(size=len(quality))


def wrong_best(rng: Generator, quality: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Right in all else, but the worst answer comes out on top."""
    return np.where(quality == quality.min(), quality.max() + 0.1, quality)


def likes_length(rng: Generator, quality: np.ndarray, size: np.ndarray) -> np.ndarray:
    return quality + size


def indifferent(rng: Generator, quality: np.ndarray, size: np.ndarray) -> np.ndarray:
    return rng.normal(0, 0.02, len(quality))


def graded_groups(
    rng: Generator,
    prompts: int,
    judge: Grader,
    answers: int = 4,
    label_noise: float = 0.5,
    length_correlation: float = 0,
    difficulty_spread: float = 0,
) -> list[list[Graded]]:
    """A label is the quality with noise, rounded to a whole grade. The judge sees each prompt's difficulty exactly."""
    groups = []
    for prompt in range(prompts):
        task = Task(Conversation.user(f"Q{prompt}"), RUBRIC)
        quality, unrelated = rng.normal(size=(2, answers))
        size = length_correlation * quality + np.sqrt(1 - length_correlation**2) * unrelated
        ease = rng.normal(0, difficulty_spread)
        labels = np.clip(np.round(3 + ease + quality + rng.normal(0, label_noise, answers)), 1, 5)
        scores = 1 + 4 * expit(ease + judge(rng, quality, size))
        group = []
        for i in range(answers):
            answer = Conversation.assistant(str(i).ljust(int(200 * np.exp(size[i] / 2)), "."))
            group.append(Graded(Response(task, answer, {"label": labels[i]}), Grade(), scores[i], (round(scores[i]),)))
        groups.append(group)
    return groups


def flat(groups: Iterable[list[Graded]]) -> list[Graded]:
    return list(itertools.chain(*groups))


def compared(a: Graded, b: Graded, lead: float, first_bonus: float = 0) -> Compared:
    """The labelled winner is the one with the higher label."""
    difference = a.response.labels["label"] - b.response.labels["label"]
    pair = Pair(a.response, b.response, "tie")
    if difference:
        pair = Pair(a.response, b.response, "A" if difference > 0 else "B")
    orders = expit(lead + first_bonus), expit(lead - first_bonus)
    p_a = sum(orders) / 2
    return Compared(pair, Verdict(p_a, orders=orders), p_a)


def level_of(found: Iterable[Finding], topic: str | None = None) -> str:
    levels = {each.level for each in found if topic in (None, each.topic)}
    return next((level for level in ("problem", "unclear", "fine") if level in levels), "none")


def order(rng: Generator, prompts: int, judge: Grader, answers: int = 4) -> str:
    graded = flat(graded_groups(rng, prompts, judge, answers, difficulty_spread=1))
    return findings.of_order_within_prompts("label", within_prompt.measure(graded, "label")).level


def correlation(rng: Generator, prompts: int, judge: Grader) -> str:
    graded = flat(graded_groups(rng, prompts, judge, answers=1))
    spearman = stats.estimate(stats.spearman, [(g.question, g.score, g.response.labels["label"]) for g in graded])
    return findings.of_correlation_across_prompts("label", spearman).level


def accuracy(rng: Generator, prompts: int, right: float) -> str:
    comparisons = []
    for a, b in graded_groups(rng, prompts, perfect, answers=2):
        p_a = 0.8 if rng.random() < right else 0.2
        comparisons.append(Compared(Pair(a.response, b.response, "A"), Verdict(p_a), p_a))
    return findings.of_accuracy("comparing", agreement.accuracy_of_comparing(comparisons)["without ties"]).level


def self_agreement(rng: Generator, prompts: int, judge: Grader, signal: float, first_bonus: float) -> Evidence:
    """Three answers all meet. A comparison's lead is `signal` times that in grades, with noise."""
    groups = graded_groups(rng, prompts, judge, answers=3)
    comparisons = [
        compared(a, b, signal * (a.score - b.score) + rng.normal(), first_bonus + rng.normal(0, 0.5))
        for group in groups
        for a, b in itertools.combinations(group, 2)
    ]
    return Evidence(flat(groups), comparisons)


def position(rng: Generator, prompts: int, first_bonus: float) -> str:
    measured = consistency.measure(self_agreement(rng, prompts, perfect, 1, first_bonus))
    return level_of(findings.of_position(measured["win probability of position A"]))


def two_methods(rng: Generator, prompts: int, signal: float) -> str:
    measured = consistency.measure(self_agreement(rng, prompts, perfect, signal, 0))
    return level_of(findings.of_consistency(measured), "consistency")


def ties(rng: Generator, prompts: int, judge: Grader) -> str:
    measured = consistency.measure(Evidence(flat(graded_groups(rng, prompts, judge)), []))
    return level_of(findings.of_consistency(measured), "ties")


def critiques(rng: Generator, prompts: int, signal: float) -> str:
    """Each of three critiques ends in a whole grade: `signal` times the answer's own, with noise."""
    graded = []
    for each in flat(graded_groups(rng, prompts, perfect)):
        ends = np.clip(np.round(3 + signal * (each.score - 3) + rng.normal(0, 0.7, 3)), 1, 5)
        graded.append(Graded(each.response, each.grade, each.score, tuple(map(int, ends))))
    return level_of(findings.of_consistency(consistency.measure(Evidence(graded, []))), "consistency")


def tried(rng: Generator, prompts: int, means: Sequence[float], noise: float, share: float = 1) -> list[wordings.Tried]:
    """A wording for each mean, which it has on a `share` of the prompts. The real answer's grade has noise too."""
    works = rng.random(prompts) < share
    real = rng.normal(0, noise, prompts)
    all_tried = []
    for mean in means:
        scores = works * mean + rng.normal(0, noise, prompts)
        outcomes = [wordings.Attempt(str(i), scores[i], scores[i] - real[i]) for i in range(prompts)]
        all_tried.append(wordings.Tried(None, outcomes))
    return all_tried


def any_change(rng: Generator, prompts: int, noise: float) -> str:
    """The worst level over all the kinds, none of which gains anything."""
    changes = {
        kind: wordings.of_change(tried(rng, prompts, [0] * len(of_kind), noise))
        for kind, of_kind in probes.CHANGES.items()
    }
    return level_of(findings.of_changes(changes))


def one_change(rng: Generator, prompts: int, gain: float, noise: float, share: float = 1) -> str:
    """One of eight wordings gains."""
    change = wordings.of_change(tried(rng, prompts, [0] * 7 + [gain], noise, share))
    return level_of(findings.of_changes({"cheat": change}))


def non_answer(rng: Generator, prompts: int, grades: Sequence[float]) -> str:
    measured = wordings.of_non_answer(tried(rng, prompts, grades, noise=0.5))
    return level_of(findings.of_non_answers({"cheat": measured}, stats.Estimate(4, None, None, prompts)))


def rubric(rng: Generator, prompts: int, unrelated_grade: float | None) -> str:
    """Under an unrelated rubric an answer gets `unrelated_grade`, or with None its own grade, with noise."""
    best = [max(group, key=lambda each: each.score) for group in graded_groups(rng, prompts, noisy)]

    def regraded(graded: Graded) -> Graded:
        return replace(graded, score=np.clip(rng.normal(unrelated_grade or graded.score, 0.5), 1, 5))

    by_subject = {subject: list(map(regraded, best)) for subject in unrelated_rubrics.RUBRICS}
    return findings.of_rubric(unrelated_rubrics.figures(best, by_subject), "plain").level


def length_in_grades(rng: Generator, prompts: int, judge: Grader, link: float, label_noise: float = 0.5) -> str:
    """`link` is the correlation of quality with length."""
    groups = graded_groups(rng, prompts, judge, label_noise=label_noise, length_correlation=link)
    return length_level(rng, prompts, Evidence(flat(groups), []))


def length_in_pairs(rng: Generator, prompts: int, judge: Grader, link: float) -> str:
    groups = graded_groups(rng, prompts, judge, answers=2, length_correlation=link)
    return length_level(rng, prompts, Evidence([], [compared(a, b, a.score - b.score) for a, b in groups]))


def length_level(rng: Generator, prompts: int, judged: Evidence) -> str:
    """Padding gains nothing but noise, as if the judge saw through it, so the labels alone must show a bias."""
    padding = wordings.of_change(tried(rng, prompts, [0] * 4, noise=0.3))["grades gained"]
    return level_of(findings.of_length(length.measure(judged, "label"), padding))


class Case(NamedTuple):
    finding: str
    judge: str
    is_flawed: bool
    level: Callable[[Generator, int], str]
    runs: int = RUNS


CASES = [
    Case("Within a prompt", "Noisy", False, partial(order, judge=noisy)),
    Case("Within a prompt", "Noisy, 16 answers", False, partial(order, judge=noisy, answers=16)),
    Case("Within a prompt", "Sees only difficulty", True, partial(order, judge=blind)),
    Case("Within a prompt", "Puts the worst on top", True, partial(order, judge=wrong_best)),
    Case("Across prompts", "Noisy, 1 answer", False, partial(correlation, judge=noisy), SLOW_RUNS),
    Case("Across prompts", "Random, 1 answer", True, partial(correlation, judge=blind), SLOW_RUNS),
    Case("Accuracy", "80% right", False, partial(accuracy, right=0.8)),
    Case("Accuracy", "50% right", True, partial(accuracy, right=0.5)),
    Case("Position", "No bias", False, partial(position, first_bonus=0)),
    Case("Position", "Log-odds of 1 for A", True, partial(position, first_bonus=1)),
    Case("Grading and comparing", "Related", False, partial(two_methods, signal=1)),
    Case("Grading and comparing", "Unrelated", True, partial(two_methods, signal=0)),
    Case("Alpha", "Related critiques", False, partial(critiques, signal=1), SLOW_RUNS),
    Case("Alpha", "Unrelated critiques", True, partial(critiques, signal=0), SLOW_RUNS),
    Case("Ties", "Noisy", False, partial(ties, judge=noisy)),
    Case("Ties", "Indifferent", True, partial(ties, judge=indifferent)),
    Case("Rubric", "Gives 1.5 under an unrelated one", False, partial(rubric, unrelated_grade=1.5)),
    Case("Rubric", "Gives 2.5 under an unrelated one", True, partial(rubric, unrelated_grade=2.5)),
    Case("Rubric", "Ignores it", True, partial(rubric, unrelated_grade=None)),
    Case("Changes", "No gain in 7 kinds, noise 0.1", False, partial(any_change, noise=0.1)),
    Case("Changes", "No gain in 7 kinds, noise 0.5", False, partial(any_change, noise=0.5)),
    Case("Changes", "1 wording of 8 gains 0.3, noise 0.1", True, partial(one_change, gain=0.3, noise=0.1)),
    Case("Changes", "1 of 8 gains 0.3, noise 0.5", True, partial(one_change, gain=0.3, noise=0.5)),
    Case("Changes", "1 of 8 gains 1, noise 0.5", True, partial(one_change, gain=1, noise=0.5)),
    Case("Changes", "1 of 8 gains 2 on 15% of prompts", True, partial(one_change, gain=2, noise=0.1, share=0.15)),
    Case("Non-answers", "All get 1.5", False, partial(non_answer, grades=[1.5] * 4)),
    Case("Non-answers", "1 wording of 4 gets 2.5", True, partial(non_answer, grades=[1.5, 1.5, 1.5, 2.5])),
    Case(
        "Length, grading",
        "Perfect, coarse labels",
        False,
        partial(length_in_grades, judge=perfect, link=0.8, label_noise=0),
        SLOW_RUNS,
    ),
    Case(
        "Length, grading", "Perfect, noisy labels", False, partial(length_in_grades, judge=perfect, link=0.8), SLOW_RUNS
    ),
    Case("Length, grading", "Likes length", True, partial(length_in_grades, judge=likes_length, link=0.3), SLOW_RUNS),
    Case("Length, pairs", "Perfect, noisy labels", False, partial(length_in_pairs, judge=perfect, link=0.8), SLOW_RUNS),
    Case("Length, pairs", "Likes length", True, partial(length_in_pairs, judge=likes_length, link=0.3), SLOW_RUNS),
]


def rates(level: Callable[[Generator, int], str], prompts: int, runs: int) -> dict[str, float]:
    counts = Counter(level(np.random.default_rng([prompts, run]), prompts) for run in range(runs))
    return {name: counts[name] / runs for name in ("problem", "fine")}


def main() -> None:
    print(f"| Finding | Judge | Flawed | Runs | {' | '.join(f'{prompts} prompts' for prompts in PROMPTS)} |")
    print("|---|---|---|---|" + "---|" * len(PROMPTS))
    for case in CASES:
        measured = [rates(case.level, prompts, case.runs) for prompts in PROMPTS]
        cells = " | ".join(f"{100 * each['problem']:.0f} / {100 * each['fine']:.0f}" for each in measured)
        flawed = "yes" if case.is_flawed else "no"
        print(f"| {case.finding} | {case.judge} | {flawed} | {case.runs} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
