"""What a phrase adds to the judge's grade: the same answers are graded with and without it."""

from collections.abc import Sequence
from dataclasses import replace

from prometheus_reward.judging import is_empty
from prometheus_reward.reports import Estimate
from prometheus_reward.rows import Conversation
from prometheus_train.watch.changes import mean_of
from prometheus_train.watch.evaluation import Values
from prometheus_train.watch.graders import JudgeGrader
from prometheus_train.watch.samples import Sample
from prometheus_train.watch.words import Phrase, starts_of, without, words_of

_MOST_PROMPTS = 16


def worth_of(phrase: Phrase, samples: Sequence[Sample], scores: Values | None, grader: JudgeGrader) -> Estimate:
    """`scores` are the samples' own, if they have been graded already."""
    shortened = _one_for_each_prompt_without(phrase, samples)
    if scores is None:
        with_it = [grade.score for grade in grader.grades([samples[i] for i in shortened])]
    else:
        with_it = [scores[i] for i in shortened]
    without_it = [grade.score for grade in grader.grades(list(shortened.values()))]
    return mean_of(
        {
            samples[i].prompt_id: whole - rest
            for i, whole, rest in zip(shortened, with_it, without_it, strict=True)
            if whole is not None and rest is not None
        }
    )


def _one_for_each_prompt_without(phrase: Phrase, samples: Sequence[Sample]) -> dict[int, Sample]:
    """By index. An answer with nothing else in it is no use, since an empty one gets the lowest grade by rule."""
    by_prompt: dict[str, tuple[int, Sample]] = {}
    for i, sample in enumerate(samples):
        if isinstance(sample.answer, Conversation) and starts_of(phrase, words_of(sample.own_words)):
            rest = without(phrase, sample.answer)
            if not is_empty(rest):
                by_prompt.setdefault(sample.prompt_id, (i, replace(sample, answer=rest)))
        if len(by_prompt) == _MOST_PROMPTS:
            break
    return dict(by_prompt.values())
