"""The stages of a synthesis: rubrics, tasks, graded answers and pairs."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from rapidfuzz.distance import Indel

from prometheus_reward import InputError, Rubric
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampling, Source
from prometheus_reward.results import GRADES, HIGHEST_GRADE
from prometheus_reward.rows import Conversation, Task
from prometheus_reward.runtime import in_batches
from prometheus_train.judge_training.feedback_collection import Example, Row, preference_row
from prometheus_train.judge_training.synthesize import questions
from prometheus_train.judge_training.synthesize.teacher import Teacher
from prometheus_train.setting import setting

Family = list[Rubric]
"""A seed or a brainstormed rubric, followed by its paraphrases."""
Ladder = list[Example]
"""One task's graded answers: one of each grade, from the lowest up."""

_TOPICS = "cooking,a job search,travel plans,a software bug,money,health,homework,a home repair,a friendship,gardening"
_RUBRICS_SHOWN = 4
_MAX_GROWTH_ROUNDS = 10
_MAX_NEW_FOR_EACH_KNOWN = 4


@dataclass
class SynthesisArguments:
    output_dir: str = field(metadata={"help": "Where the collections and report.json go."})
    teacher: str | None = setting(None, "A chat model's hub name or folder.")
    teacher_url: list[str] | None = setting(
        None, "vLLM servers with the teacher. Without one, it runs in this process."
    )
    teacher_dtype: str | None = setting(None, "The dtype of a teacher in this process.")
    seed_rubrics: list[str] | None = setting(None, "Names or files of rubrics with five scores. Default: the built-in.")
    topics: list[str] | None = setting(None, "What the instructions are about. Default: ten everyday topics.")
    num_rubrics: int = setting(1000, "How many rubrics to grow the seeds into.")
    max_similarity: float = setting(0.7, "A rubric or instruction with a higher ROUGE-L to an earlier one is dropped.")
    test_share: float = setting(0.05, "The share of rubrics that is held out, each with its paraphrases.")
    instructions_per_rubric: int = setting(20, "Each instruction gives five graded rows and ten pairs.")
    response_words: int = setting(150, "The length asked of every response, whatever its grade.")
    critique_words: int = setting(120, "The length allowed to a critique or an instruction.")
    max_tokens: int = setting(1024, "The most tokens in one of the teacher's replies.")
    temperature: float = setting(1.0, "The teacher's sampling temperature.")
    attempts: int = setting(4, "Tries for each piece of text before it is dropped.")
    seed: int = setting(0, "With the recipe, it decides all that the teacher is asked.")

    def __post_init__(self) -> None:
        if self.teacher is None and not self.teacher_url:
            raise InputError("Name a `teacher` or a `teacher_url`.")
        if min(self.num_rubrics, self.instructions_per_rubric, self.attempts) < 1 or not 0 <= self.test_share < 1:
            raise InputError("The counts must be positive, and `test_share` at least 0 and below 1.")

    def teacher_policy(self) -> Policy:
        urls = tuple(self.teacher_url or ())
        source = Source(self.teacher, urls, dtype=self.teacher_dtype, key_variable=POLICY_KEY_VARIABLE)
        return Policy(source, Sampling(1, self.max_tokens, self.temperature, top_p=0.9))


class Stages:
    """The steps of a synthesis. They share a seeded generator, so a resumed run asks what is already answered."""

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
        """Write instructions for each rubric, and a reference answer for each instruction."""
        args = self._args
        instructions: dict[Rubric, list[str]] = {rubric: [] for rubric in rubrics}
        for round_ in range(args.instructions_per_rubric):
            asked = [questions.instruction(rubric, self._topic(), args.critique_words) for rubric in rubrics]
            for rubric, text in zip(rubrics, self._teacher.ask("instructions", asked, round_), strict=True):
                if text:
                    self._add_if_new(text, instructions[rubric], "instructions")

        tasks = [Task(Conversation.user(text), rubric) for rubric, texts in instructions.items() for text in texts]
        asked_for_references = [questions.answer(task, HIGHEST_GRADE, args.response_words) for task in tasks]
        # Without a `batch` of their own, the references would equal the answers of the highest grade.
        references = self._teacher.ask("references", asked_for_references, batch=1)
        return [replace(task, reference=each) for task, each in zip(tasks, references, strict=True) if each]

    def ladders(self, tasks: list[Task]) -> list[Ladder]:
        """Write an answer and a critique of each grade. A task that lacks one is dropped, to keep grades balanced."""
        ladders = self._with_critiques(self._answers(tasks))
        self._teacher.drop("instructions without all five grades", len(tasks) - len(ladders))
        return ladders

    def pairs(self, ladders: list[Ladder]) -> list[Row]:
        """Write a comparison of every two answers of each ladder. The better one stands first in every other pair."""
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
        """Write an answer of each grade for each task, and return the complete ladders, still without critiques."""
        asked = [questions.answer(task, grade, self._args.response_words) for task in tasks for grade in GRADES]
        ladders = []
        for task, answers in zip(tasks, in_batches(self._teacher.ask("responses", asked), len(GRADES)), strict=True):
            ladder = [Example(task, (each,), "", grade) for grade, each in zip(GRADES, answers, strict=True) if each]
            if len({example.answers for example in ladder}) == len(GRADES):
                ladders.append(ladder)
        return ladders

    def _with_critiques(self, drafts: list[Ladder]) -> list[Ladder]:
        asked = [questions.critique(example, self._args.critique_words) for draft in drafts for example in draft]
        replies = self._teacher.ask("critiques", asked)
        ladders = []
        for draft, critiques in zip(drafts, in_batches(replies, len(GRADES)), strict=True):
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


def rouge_l(first: str, second: str) -> float:
    """Return the F-measure of the longest common subsequence of words."""
    return float(Indel.normalized_similarity(_words(first), _words(second)))


def distinct_share(texts: Iterable[str], n: int) -> float | None:
    """Return the number of distinct n-grams over the number of all, or None if there are none."""
    counts: Counter[int] = Counter()  # Hashes take far less memory than the n-grams would.
    for words in map(_words, texts):
        counts.update(hash(tuple(words[start : start + n])) for start in range(len(words) - n + 1))
    return round(len(counts) / counts.total(), 3) if counts else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
