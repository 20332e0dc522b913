"""A synthesis from start to end: run its stages, split the rows for training and testing, and report on them."""

import logging
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prometheus_reward import InputError, JudgeError, Rubric
from prometheus_reward.engines import Sampler
from prometheus_reward.jobs import work_folder
from prometheus_reward.prompts import PUBLISHED
from prometheus_reward.rows import STOCK_RUBRICS
from prometheus_reward.runtime import loop, write_json
from prometheus_reward.tables import write_table
from prometheus_train.judge_training.feedback_collection import Row, feedback_row
from prometheus_train.judge_training.synthesize.stages import (
    Family,
    Stages,
    SynthesisArguments,
    distinct_share,
    rouge_l,
)
from prometheus_train.judge_training.synthesize.teacher import Teacher
from prometheus_train.recipes import parse, run_folder

logger = logging.getLogger(__name__)


def main(command: str, argv: Sequence[str]) -> None:
    [args] = parse(command, [SynthesisArguments], argv)
    seeds = [_seed(name) for name in args.seed_rubrics or STOCK_RUBRICS]
    folder = Path(args.output_dir)
    if not run_folder.claim(folder, args, content=seeds):
        return

    policy = args.teacher_policy()
    with work_folder(folder / "work.partial") as store:
        teacher = Teacher(loop.run(Sampler.open(policy, args.seed, store)), args.attempts)
        splits = _synthesize(teacher, seeds, args)
        for name, rows in splits.items():
            write_table(rows, folder / f"{name}.jsonl")
        report = report_of(splits, teacher)
        write_json(folder / "report.json", report)
    run_folder.finish(folder)
    logger.info("\n".join(f"{name}: {value}" for name, value in report.items()))


def _seed(name: str) -> Rubric:
    rubric = Rubric.load(name)
    if not isinstance(rubric, Rubric) or not rubric.scores:
        raise InputError("Each seed rubric needs descriptions of all five scores.")
    return rubric


def _synthesize(teacher: Teacher, seeds: list[Rubric], args: SynthesisArguments) -> dict[str, list[Row]]:
    """Return the train and the test split of each collection."""
    stages = Stages(teacher, args)
    families = stages.rubrics(seeds)
    tasks = stages.tasks([rubric for family in families for rubric in family])
    ladders = stages.ladders(tasks)
    if not ladders:
        raise JudgeError(
            f"The teacher wrote nothing usable (dropped: {dict(teacher.dropped)}). Causes: {dict(teacher.causes)}."
        )
    collections = {
        "feedback": [feedback_row(example) for ladder in ladders for example in ladder],
        "preference": stages.pairs(ladders),
    }

    used_rubrics = {ladder[0].task.single_rubric for ladder in ladders}
    used_families = [family for family in families if used_rubrics.intersection(family)]
    test_criteria = _test_criteria(used_families, args.test_share, args.seed)
    splits = {}
    for name, rows in collections.items():
        splits[f"{name}-train"] = [row for row in rows if row["orig_criteria"] not in test_criteria]
        splits[f"{name}-test"] = [row for row in rows if row["orig_criteria"] in test_criteria]
    return splits


def _test_criteria(families: list[Family], share: float, seed: int) -> set[str]:
    """Return the criteria to test on. Families are held out whole, since a trained rubric's paraphrase isn't unseen."""
    if share == 0:
        return set()
    wanted = max(1, round(share * len(families)))
    count = min(wanted, len(families) - 1)  # One must be left to train on.
    return {rubric.criteria for family in random.Random(seed).sample(families, count) for rubric in family}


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
