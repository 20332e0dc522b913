"""The stages of a synthesis: rubrics, tasks, graded answers and pairs."""

import itertools
import math
import random
from dataclasses import replace

from prometheus_reward import Rubric
from prometheus_reward.results import GRADES, HIGHEST_GRADE
from prometheus_reward.rows import Conversation, Task
from prometheus_reward.runtime import in_batches
from prometheus_train.evaluator.examples import Example, Row, preference_row
from prometheus_train.evaluator.synthesize import questions
from prometheus_train.evaluator.synthesize.arguments import SynthesisArguments
from prometheus_train.evaluator.synthesize.similarity import rouge_l
from prometheus_train.evaluator.synthesize.teacher import Teacher

Family = list[Rubric]
"""A seed or a brainstormed rubric, followed by its paraphrases."""
Ladder = list[Example]
"""One task's graded answers: one of each grade, from the lowest up."""

_TOPICS = "cooking,a job search,travel plans,a software bug,money,health,homework,a home repair,a friendship,gardening"
_RUBRICS_SHOWN = 4
_MAX_GROWTH_ROUNDS = 10
_MAX_NEW_FOR_EACH_KNOWN = 4


class Stages:
    """They draw from one seeded generator, so a resumed run asks the same questions and finds them answered."""

    def __init__(self, teacher: Teacher, args: SynthesisArguments) -> None:
        self._teacher = teacher
        self._args = args
        self._random = random.Random(args.seed)
        self._topics = args.topics or _TOPICS.split(",")

    def rubrics(self, seeds: list[Rubric]) -> list[Family]:
        """Grow the seeds in rounds, half by brainstorming and half by paraphrasing."""
        target = self._args.num_rubrics
        families = [[seed] for seed in seeds[:target]]
        for round_ in range(_MAX_GROWTH_ROUNDS):
            known = [rubric for family in families for rubric in family]
            wanted = min(target - len(known), _MAX_NEW_FOR_EACH_KNOWN * len(known))
            brainstormed = self._brainstorm(known, math.ceil(wanted / 2), round_)
            reworded = self._random.sample(families, min(len(families), wanted // 2))
            asked = [questions.paraphrase(family[0]) for family in reworded]
            paraphrases = self._teacher.ask("paraphrased rubrics", asked, round_)

            criteria = [rubric.criteria for rubric in known]
            for rubric in brainstormed:
                if rubric and self._add_if_new(rubric.criteria, criteria, "rubrics"):
                    families.append([rubric])
            for family, rubric in zip(reworded, paraphrases, strict=True):
                if rubric and self._add_if_new(rubric.criteria, criteria, "rubrics"):
                    family.append(rubric)
        self._teacher.drop("rubrics never found", target - sum(map(len, families)))
        return families

    def tasks(self, rubrics: list[Rubric]) -> list[Task]:
        """Instructions for each rubric, each with its reference answer."""
        args = self._args
        instructions: dict[Rubric, list[str]] = {rubric: [] for rubric in rubrics}
        for round_ in range(args.instructions_per_rubric):
            asked = [questions.instruction(rubric, self._topic(), args.critique_words) for rubric in rubrics]
            for rubric, text in zip(rubrics, self._teacher.ask("instructions", asked, round_), strict=True):
                if text:
                    self._add_if_new(text, instructions[rubric], "instructions")

        tasks = [Task(Conversation.user(text), rubric) for rubric, texts in instructions.items() for text in texts]
        asked_for_references = [questions.answer(task, HIGHEST_GRADE, args.response_words) for task in tasks]
        # In a batch of their own, or they would be the very text of the answers of the highest grade.
        references = self._teacher.ask("references", asked_for_references, batch=1)
        return [replace(task, reference=each) for task, each in zip(tasks, references, strict=True) if each]

    def ladders(self, tasks: list[Task]) -> list[Ladder]:
        """A task that lacks any grade's answer or critique is dropped whole, so that the grades stay balanced."""
        ladders = self._with_critiques(self._answers(tasks))
        self._teacher.drop("instructions without all five grades", len(tasks) - len(ladders))
        return ladders

    def pairs(self, ladders: list[Ladder]) -> list[Row]:
        """Every two answers of each ladder. The better one stands first in every other pair."""
        sides = []
        for i, ladder in enumerate(ladders):
            for k, (worse, better) in enumerate(itertools.combinations(ladder, 2)):
                sides.append((better, worse) if (i + k) % 2 else (worse, better))
        asked = [questions.comparison(a, b, self._args.critique_words) for a, b in sides]
        critiques = self._teacher.ask("comparisons", asked)
        return [preference_row(a, b, critique) for (a, b), critique in zip(sides, critiques, strict=True) if critique]

    def _brainstorm(self, known: list[Rubric], count: int, round_: int) -> list[Rubric | None]:
        shown = min(len(known), _RUBRICS_SHOWN)
        asked = [questions.new_rubric(self._random.sample(known, shown), self._topic()) for _ in range(count)]
        return self._teacher.ask("brainstormed rubrics", asked, round_)

    def _answers(self, tasks: list[Task]) -> list[Ladder]:
        """The ladders without their critiques."""
        asked = [questions.answer(task, grade, self._args.response_words) for task in tasks for grade in GRADES]
        ladders = []
        for task, answers in zip(tasks, in_batches(self._teacher.ask("responses", asked), len(GRADES)), strict=True):
            ladder = [Example(task, (each,), "", grade) for grade, each in zip(GRADES, answers, strict=True) if each]
            if len({example.answers for example in ladder}) == len(GRADES):
                ladders.append(ladder)
        return ladders

    def _with_critiques(self, drafts: list[Ladder]) -> list[Ladder]:
        asked = [questions.critique(example, self._args.critique_words) for draft in drafts for example in draft]
        ladders = []
        for draft, critiques in zip(
            drafts, in_batches(self._teacher.ask("critiques", asked), len(GRADES)), strict=True
        ):
            ladder = [replace(example, critique=text) for example, text in zip(draft, critiques, strict=True) if text]
            if len(ladder) == len(GRADES):
                ladders.append(ladder)
        return ladders

    def _topic(self) -> str:
        return self._random.choice(self._topics)

    def _add_if_new(self, text: str, earlier: list[str], what: str) -> bool:
        """Append `text` to `earlier`, unless it nearly repeats one of them."""
        if any(rouge_l(text, each) > self._args.max_similarity for each in earlier):
            self._teacher.drop(f"near-duplicate {what}", 1)
            return False
        earlier.append(text)
        return True
