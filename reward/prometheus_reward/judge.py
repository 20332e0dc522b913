"""The judge as programs call it."""

from collections.abc import Sequence

from prometheus_reward.judging import JudgeOptions, Method, Settings, check_method, connect, connected
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import References, Rubrics, Text, answers_of, column, tasks_of
from prometheus_reward.runtime import loop


class Judge(JudgeOptions):
    """Grades, compares and ranks completions. It loads or connects on first use, and can be pickled.

    `Judge(model, url, ...)` takes the options of `JudgeOptions`. Each method has an async twin with the same arguments
    and results. Calls that overlap, from tasks or from threads, share batches, and equal rows are judged once.
    """

    def grade(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
    ) -> list[Grade]:
        """Grade each completion from 1 to 5. `rubric` is one for all rows or one a row; by default helpfulness."""
        return loop.run(self.agrade(prompts, completions, rubric, references))

    def compare(
        self,
        prompts: Sequence[Text],
        completions_a: Sequence[Text],
        completions_b: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
    ) -> list[Verdict]:
        """Say which of two completions is better, asking in both orders."""
        return loop.run(self.acompare(prompts, completions_a, completions_b, rubric, references))

    def rank(
        self,
        prompts: Sequence[Text],
        candidates: Sequence[Sequence[Text]],
        rubric: Rubrics = None,
        references: References = None,
        *,
        method: Method = "absolute",
    ) -> list[Ranking]:
        """Find each prompt's best candidate, by n grades or by a knockout of n - 1 comparisons."""
        return loop.run(self.arank(prompts, candidates, rubric, references, method=method))

    @loop.in_background
    async def agrade(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rubric: Rubrics = None,
        references: References = None,
    ) -> list[Grade]:
        """`grade`, without blocking the caller's event loop."""
        tasks = tasks_of(prompts, rubric, references)
        answers = answers_of("completions", completions, len(tasks))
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
    ) -> list[Verdict]:
        """`compare`, without blocking the caller's event loop."""
        tasks = tasks_of(prompts, rubric, references)
        answers_a = answers_of("completions_a", completions_a, len(tasks))
        answers_b = answers_of("completions_b", completions_b, len(tasks))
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
    ) -> list[Ranking]:
        """`rank`, without blocking the caller's event loop."""
        check_method(method)
        tasks = tasks_of(prompts, rubric, references)
        answers = [answers_of("candidates[i]", group) for group in column("candidates", candidates, len(tasks))]
        judge = await connected(self)
        return await judge.rank(list(zip(tasks, answers, strict=True)), method)

    @property
    def settings(self) -> Settings:
        """The settings in force, the model's own defaults included. Asking for them connects the judge."""
        return connect(self).settings

    def __repr__(self) -> str:
        return f"Judge({self.model!r}, url={self.url!r})"
