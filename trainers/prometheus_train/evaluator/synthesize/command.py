"""A synthesis from start to end."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

from prometheus_reward import InputError, JudgeError, Rubric
from prometheus_reward.engines import Sampler
from prometheus_reward.jobs import work_folder
from prometheus_reward.rows import STOCK_RUBRICS
from prometheus_reward.runtime import loop, write_json
from prometheus_reward.tables import write_table
from prometheus_train.evaluator.examples import Row, feedback_row
from prometheus_train.evaluator.synthesize.arguments import SynthesisArguments
from prometheus_train.evaluator.synthesize.report import report_of
from prometheus_train.evaluator.synthesize.stages import Family, Stages
from prometheus_train.evaluator.synthesize.teacher import Teacher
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
    """The train and test split of each collection."""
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
    """A paraphrase of a trained rubric wouldn't be unseen, so families are held out whole."""
    if share == 0:
        return set()
    wanted = max(1, round(share * len(families)))
    count = min(wanted, len(families) - 1)  # One must be left to train on.
    return {rubric.criteria for family in random.Random(seed).sample(families, count) for rubric in family}
