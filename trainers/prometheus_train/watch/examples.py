"""The samples that the report shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.errors import Failure
from prometheus_reward.reports import with_roles
from prometheus_train.watch.evaluation import Evaluation
from prometheus_train.watch.samples import Sample

_SHOWN = 8
_MOST_CHARACTERS = 4000


@dataclass(frozen=True)
class Shown:
    step: int
    text: str
    scores: dict[str, float]
    """By the grader's name."""


@dataclass(frozen=True)
class Example:
    last_turn: str
    prompt: str
    answers: list[Shown]


def examples_of(sides: Sequence[tuple[Evaluation, Sequence[Sample]]]) -> list[Example]:
    """Prompts from all over the last evaluation, whatever their grades, with their answer at each that has one."""
    indexes = [{prompt: i for i, prompt in enumerate(evaluation.prompts)} for evaluation, _ in sides]
    prompts = list(indexes[-1])
    examples = []
    for prompt in prompts[:: max(1, len(prompts) // _SHOWN)][:_SHOWN]:
        answers = [
            _shown(evaluation, samples, index_of[prompt])
            for (evaluation, samples), index_of in zip(sides, indexes, strict=True)
            if prompt in index_of
        ]
        asked = sides[-1][1][indexes[-1][prompt]].prompt
        examples.append(Example(asked.turns[-1].text if asked.turns else "", _shortened(with_roles(asked)), answers))
    return examples


def _shown(evaluation: Evaluation, samples: Sequence[Sample], i: int) -> Shown:
    answer = samples[i].answer
    text = f"(no answer: {answer.message})" if isinstance(answer, Failure) else answer.text
    gradings = sorted(evaluation.gradings.items())
    scores = {name: score for name, each in gradings if (score := each.scores[i]) is not None}
    return Shown(evaluation.step, _shortened(text), scores)


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - _MOST_CHARACTERS:,} characters aren't shown]\n{text[-half:]}"
