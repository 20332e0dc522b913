"""`Judge`, the Python interface for grading, comparing and ranking completions."""

from collections.abc import Sequence

from prometheus_reward.backends import JudgeOptions, Settings
from prometheus_reward.judging import Method, check_method, connect, connected
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import MaybeAnswer, References, Rubrics, Text, Tools, answer_of, column, tasks_of
from prometheus_reward.runtime import loop


class Judge(JudgeOptions):
    """Grades, compares and ranks completions. It loads or connects on first use, and can be pickled.

    `Judge(model, url, ...)` takes the options of `JudgeOptions`. Each method has an async twin with the same arguments
    and results. Calls that overlap, from tasks or from threads, share batches, and equal rows are judged once.

    `references` has a reference answer for each prompt, and `tools` the schemas that the policy was offered with it.
    """

    def grade(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
        *,
        tools: Tools = None,
    ) -> list[Grade]:
        """Grade each completion from 1 to 5.

        `rubric` is one rubric or `Checklist` for all rows, or a list with one for each. The default is helpfulness.
        """
        return loop.run(self.agrade(prompts, completions, rubric, references, tools=tools))

    def compare(
        self,
        prompts: Sequence[Text],
        completions_a: Sequence[Text],
        completions_b: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
        *,
        tools: Tools = None,
    ) -> list[Verdict]:
        """Say which of two completions is better, asking in both orders."""
        return loop.run(self.acompare(prompts, completions_a, completions_b, rubric, references, tools=tools))

    def rank(
        self,
        prompts: Sequence[Text],
        candidates: Sequence[Sequence[Text]],
        rubric: Rubrics = None,
        references: References = None,
        *,
        method: Method = "absolute",
        tools: Tools = None,
    ) -> list[Ranking]:
        """Find each prompt's best candidate, by n grades or by a knockout of n - 1 comparisons."""
        return loop.run(self.arank(prompts, candidates, rubric, references, method=method, tools=tools))

    @loop.in_background
    async def agrade(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
        *,
        tools: Tools = None,
    ) -> list[Grade]:
        """Do what `grade` does, without blocking the caller's event loop."""
        prompts = column("prompts", prompts)
        tasks = tasks_of(prompts, rubric, references, tools)
        answers = self._answers("completions", completions, prompts)
        judge = await connected(self)
        return await judge.grade(list(zip(tasks, answers, strict=True)))

    @loop.in_background
    async def acompare(
        self,
        prompts: Sequence[Text],
        completions_a: Sequence[Text],
        completions_b: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
        *,
        tools: Tools = None,
    ) -> list[Verdict]:
        """Do what `compare` does, without blocking the caller's event loop."""
        prompts = column("prompts", prompts)
        tasks = tasks_of(prompts, rubric, references, tools)
        answers_a = self._answers("completions_a", completions_a, prompts)
        answers_b = self._answers("completions_b", completions_b, prompts)
        judge = await connected(self)
        return await judge.compare(list(zip(tasks, answers_a, answers_b, strict=True)))

    @loop.in_background
    async def arank(
        self,
        prompts: Sequence[Text],
        candidates: Sequence[Sequence[Text]],
        rubric: Rubrics = None,
        references: References = None,
        *,
        method: Method = "absolute",
        tools: Tools = None,
    ) -> list[Ranking]:
        """Do what `rank` does, without blocking the caller's event loop."""
        check_method(method)
        prompts = column("prompts", prompts)
        tasks = tasks_of(prompts, rubric, references, tools)
        answers = [
            [answer_of(completion, prompt, self.reasoning_opened) for completion in column("candidates[i]", group)]
            for group, prompt in zip(column("candidates", candidates, len(prompts)), prompts, strict=True)
        ]
        judge = await connected(self)
        return await judge.rank(list(zip(tasks, answers, strict=True)), method)

    @property
    def settings(self) -> Settings:
        """The settings in force, the model's own defaults included. Asking for them connects the judge."""
        return connect(self).settings

    def _answers(self, name: str, completions: Sequence[Text], prompts: Sequence[Text]) -> list[MaybeAnswer]:
        rows = zip(column(name, completions, len(prompts)), prompts, strict=True)
        return [answer_of(completion, prompt, self.reasoning_opened) for completion, prompt in rows]

    def __repr__(self) -> str:
        return f"Judge({self.model!r}, url={self.url!r})"
