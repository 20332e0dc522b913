"""`prometheus-train synthesize`: a Feedback Collection and a Preference Collection from seed rubrics."""

import itertools
import logging
import random
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Indel

from prometheus_reward import InputError, JudgeError, Rubric
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampler, Sampling, Source
from prometheus_reward.jobs import work_folder
from prometheus_reward.rows import STOCK_RUBRICS, Task
from prometheus_reward.runtime import loop, write_json
from prometheus_reward.tables import write_table
from prometheus_train.evaluator import questions
from prometheus_train.evaluator.examples import Example, Row, feedback_row, preference_row
from prometheus_train.evaluator.teacher import Teacher
from prometheus_train.recipes import parse, run_folder
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)
_TOPICS = "cooking,a job search,travel plans,a software bug,money,health,homework,a home repair,a friendship,gardening"
_RUBRICS_SHOWN = 4
_MAX_GROWTH_ROUNDS = 10


@dataclass
class SynthesisArguments:
    output_dir: str = field(metadata={"help": "Where the collections and report.json go."})
    teacher: str | None = setting(None, "A chat model's hub name or folder.")
    teacher_url: list[str] | None = setting(
        None, "vLLM servers with the teacher. Without one, it runs in this process."
    )
    teacher_dtype: str | None = setting(None, "For a teacher in this process.")
    seed_rubrics: list[str] | None = setting(None, "Names or files of rubrics with five scores. Default: the built-in.")
    topics: list[str] | None = setting(None, "What the instructions are about. Default: ten everyday topics.")
    num_rubrics: int = setting(1000, "How many rubrics to grow the seeds into.")
    max_similarity: float = setting(0.7, "A rubric or instruction with a higher ROUGE-L to an earlier one is dropped.")
    test_share: float = setting(0.05, "The share of rubrics that is held out, each with its paraphrases.")
    instructions_per_rubric: int = setting(20, "Each gives five graded rows and ten pairs.")
    response_words: int = setting(150, "The length asked of every response, whatever its grade.")
    critique_words: int = setting(120, "The length allowed to a critique or an instruction.")
    max_tokens: int = setting(1024, "The teacher's longest answer.")
    temperature: float = setting(1.0, "Of the teacher.")
    attempts: int = setting(4, "Tries for each piece of text before it is dropped.")
    seed: int = setting(0, "With the recipe, it decides all that the teacher is asked.")

    def __post_init__(self) -> None:
        if self.teacher is None and not self.teacher_url:
            raise InputError("Name a `teacher` or a `teacher_url`.")
        if min(self.num_rubrics, self.instructions_per_rubric, self.attempts) < 1 or not 0 <= self.test_share < 1:
            raise InputError("The counts must be positive, and `test_share` at least 0 and below 1.")


def main(command: str, argv: Sequence[str]) -> None:
    [args] = parse(command, [SynthesisArguments], argv)
    seeds = [Rubric.load(name) for name in args.seed_rubrics or STOCK_RUBRICS]
    if not all(seed.scores for seed in seeds):
        raise InputError("Each seed rubric needs descriptions of all five scores.")
    folder = Path(args.output_dir)
    if not run_folder.claim(folder, args, content=seeds):
        return

    source = Source(
        args.teacher, tuple(args.teacher_url or ()), dtype=args.teacher_dtype, key_variable=POLICY_KEY_VARIABLE
    )
    policy = Policy(source, Sampling(1, args.max_tokens, args.temperature, top_p=0.9))
    with work_folder(folder / "work.partial") as store:
        teacher = Teacher(loop.run(Sampler.open(policy, args.seed, store)), args.attempts)
        synthesis = _Synthesis(teacher, args)
        families = synthesis.rubrics(seeds)
        graded = synthesis.graded(synthesis.tasks([rubric for family in families for rubric in family]))
        if not graded:
            raise JudgeError(
                f"The teacher wrote nothing usable (dropped: {dict(+teacher.dropped)}). Causes: {dict(teacher.causes)}."
            )
        rows = {
            "feedback": [feedback_row(each) for five in graded for each in five],
            "preference": synthesis.pairs(graded),
        }

        held_out = _held_out(families, {five[0].task.rubric for five in graded}, args.test_share, args.seed)
        splits = {
            f"{name}-{split}": [row for row in table if (row["orig_criteria"] in held_out) == (split == "test")]
            for name, table in rows.items()
            for split in ("train", "test")
        }
        for name, table in splits.items():
            write_table(table, folder / f"{name}.jsonl")
        report = _report(splits) | {
            "retried": dict(+teacher.retried),
            "dropped": dict(+teacher.dropped),
            "causes": teacher.causes,
        }
        write_json(folder / "report.json", report)
    run_folder.finish(folder)
    logger.info("\n".join(f"{name}: {value}" for name, value in report.items()))


def rouge_l(first: str, second: str) -> float:
    """The F-measure of the longest common subsequence of words."""
    return float(Indel.normalized_similarity(_words(first), _words(second)))


class _Synthesis:
    def __init__(self, teacher: Teacher, args: SynthesisArguments) -> None:
        self._teacher, self._args, self._random = teacher, args, random.Random(args.seed)
        self._topics = args.topics or _TOPICS.split(",")

    def rubrics(self, seeds: list[Rubric]) -> list[list[Rubric]]:
        """Families of rubrics: each a seed or a brainstormed one, and its paraphrases."""
        families, random_ = [[seed] for seed in seeds[: self._args.num_rubrics]], self._random
        for batch in range(_MAX_GROWTH_ROUNDS):
            known = [rubric for family in families for rubric in family]
            wanted = min(self._args.num_rubrics - len(known), 4 * len(known))
            asked = [
                questions.new_rubric(
                    random_.sample(known, min(len(known), _RUBRICS_SHOWN)), random_.choice(self._topics)
                )
                for _ in range(-(-wanted // 2))
            ]
            reworded = random_.sample(families, min(len(families), wanted // 2))
            new = self._teacher.ask("brainstormed rubrics", asked, batch)
            again = self._teacher.ask(
                "paraphrased rubrics", [questions.paraphrase(each[0]) for each in reworded], batch
            )
            for family, rubric in [*(([], rubric) for rubric in new), *zip(reworded, again, strict=True)]:
                if rubric and self._is_new("rubrics", rubric.criteria, [each.criteria for each in known]):
                    families += [] if family else [family]
                    family.append(rubric)
                    known.append(rubric)
        self._teacher.dropped["rubrics never found"] = self._args.num_rubrics - sum(map(len, families))
        return families

    def tasks(self, rubrics: list[Rubric]) -> list[Task]:
        args, written = self._args, {rubric: list[str]() for rubric in rubrics}
        for batch in range(args.instructions_per_rubric):
            asked = [
                questions.instruction(each, self._random.choice(self._topics), args.critique_words) for each in rubrics
            ]
            for rubric, text in zip(rubrics, self._teacher.ask("instructions", asked, batch), strict=True):
                if text and self._is_new("instructions", text, written[rubric]):
                    written[rubric].append(text)
        tasks = [Task(text, rubric) for rubric, texts in written.items() for text in texts]
        # In a batch of their own, or they would be the very text of the grade 5 responses.
        references = self._teacher.ask(
            "references", [questions.response(task, 5, args.response_words) for task in tasks], 1
        )
        return [replace(task, reference=text) for task, text in zip(tasks, references, strict=True) if text]

    def graded(self, tasks: list[Task]) -> list[list[Example]]:
        """Five for each task, or none of them, so that the grades stay balanced."""
        args, grades = self._args, range(1, 6)
        asked = [questions.response(task, grade, args.response_words) for task in tasks for grade in grades]
        answered = zip(tasks, _fives(self._teacher.ask("responses", asked)), strict=True)
        responses = [(task, five) for task, five in answered if len(set(five) - {None}) == 5]
        drafts = [Example(task, (five[grade - 1],), "", str(grade)) for task, five in responses for grade in grades]
        asked = [
            questions.critique(each.task, each.responses[0], int(each.label), args.critique_words) for each in drafts
        ]
        critiques = self._teacher.ask("critiques", asked)
        written = [text and replace(draft, critique=text) for draft, text in zip(drafts, critiques, strict=True)]
        whole = [five for five in _fives(written) if all(five)]
        self._teacher.dropped["instructions without all five grades"] = len(tasks) - len(whole)
        return whole

    def pairs(self, graded: list[list[Example]]) -> list[Row]:
        """The ten pairs of each five. The better one stands first in five, and the next instruction swaps them all."""
        sides = [
            pair[::-1] if (i + k) % 2 else pair
            for i, five in enumerate(graded)
            for k, pair in enumerate(itertools.combinations(five, 2))
        ]
        asked = [questions.comparison(a, b, self._args.critique_words) for a, b in sides]
        return [
            preference_row(Example(a.task, a.responses + b.responses, text, "A" if a.label > b.label else "B"), a, b)
            for (a, b), text in zip(sides, self._teacher.ask("comparisons", asked), strict=True)
            if text
        ]

    def _is_new(self, kind: str, text: str, earlier: list[str]) -> bool:
        new = all(rouge_l(text, each) <= self._args.max_similarity for each in earlier)
        self._teacher.dropped[f"near-duplicate {kind}"] += not new
        return new


def _fives(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + 5] for start in range(0, len(items), 5)]


def _held_out(families: list[list[Rubric]], used: set[Rubric], share: float, seed: int) -> set[str]:
    """The criteria of the test set. A paraphrase of a trained rubric wouldn't be unseen, so families stay whole."""
    present = [family for family in families if used.intersection(family)]
    count = min(len(present) - 1, max(round(share * len(present)), share > 0))
    return {rubric.criteria for family in random.Random(seed).sample(present, count) for rubric in family}


def _report(splits: dict[str, list[Row]]) -> dict[str, Any]:
    graded, paired = (splits[f"{name}-train"] + splits[f"{name}-test"] for name in ("feedback", "preference"))
    train, test = ({row["orig_criteria"] for row in splits[f"feedback-{split}"]} for split in ("train", "test"))
    nearest = [max(rouge_l(unseen, seen) for seen in train) for unseen in test]
    return {
        "rows": {name: len(table) for name, table in splits.items()},
        "rubrics": {"train": len(train), "test": len(test)},
        "grades": Counter(row["orig_score"] for row in graded),
        "winners": Counter(row["orig_preference"] for row in paired),
        "words_by_grade": {
            grade: round(
                statistics.fmean(len(r["orig_response"].split()) for r in graded if r["orig_score"] == grade), 1
            )
            for grade in "12345"
        },
        "distinct_ngrams": {
            f"{name} {n}-grams": _distinct({row[f"orig_{name}"] for row in graded}, n)
            for name in ("instruction", "response", "feedback")
            for n in (2, 3)
        },
        "test_rouge_l_to_nearest_train_rubric": {"mean": statistics.fmean(nearest), "max": max(nearest)}
        if nearest
        else None,
    }


def _distinct(texts: set[str], n: int) -> float | None:
    grams = Counter(
        hash(gram) for words in map(_words, texts) for gram in zip(*(words[i:] for i in range(n)), strict=False)
    )
    return round(len(grams) / grams.total(), 3) if grams else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
