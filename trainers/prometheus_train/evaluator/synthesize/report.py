"""What was synthesized: its balance, its variety, and how far the test rubrics are from the trained ones."""

import statistics
from collections import Counter
from typing import Any

from prometheus_reward.prompts import PUBLISHED
from prometheus_train.evaluator.examples import Row
from prometheus_train.evaluator.synthesize.similarity import distinct_share, rouge_l
from prometheus_train.evaluator.synthesize.teacher import Teacher


def report_of(splits: dict[str, list[Row]], teacher: Teacher) -> dict[str, Any]:
    feedback = splits["feedback-train"] + splits["feedback-test"]
    preference = splits["preference-train"] + splits["preference-test"]
    train_criteria = {row["orig_criteria"] for row in splits["feedback-train"]}
    test_criteria = {row["orig_criteria"] for row in splits["feedback-test"]}
    return {
        "rows": {name: len(rows) for name, rows in splits.items()},
        "rubrics": {"train": len(train_criteria), "test": len(test_criteria)},
        "grades": Counter(row["orig_score"] for row in feedback),
        "winners": Counter(row["orig_preference"] for row in preference),
        "words_by_grade": {label: _mean_words(feedback, label) for label in PUBLISHED.grading.labels},
        "distinct_ngrams": {
            f"{name} {n}-grams": distinct_share({row[f"orig_{name}"] for row in feedback}, n)
            for name in ("instruction", "response", "feedback")
            for n in (2, 3)
        },
        "test_rouge_l_to_nearest_train_rubric": _similarity_to_nearest(test_criteria, train_criteria),
        "retried": dict(teacher.retried),
        "dropped": dict(teacher.dropped),
        "causes": teacher.causes,
    }


def _mean_words(feedback: list[Row], label: str) -> float:
    lengths = [len(row["orig_response"].split()) for row in feedback if row["orig_score"] == label]
    return round(statistics.fmean(lengths), 1)


def _similarity_to_nearest(test_criteria: set[str], train_criteria: set[str]) -> dict[str, float] | None:
    if not test_criteria:
        return None
    nearest = [max(rouge_l(unseen, seen) for seen in train_criteria) for unseen in test_criteria]
    return {"mean": statistics.fmean(nearest), "max": max(nearest)}
