"""The policy's completions, with the rows that they answer, and how they are stored."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.reports import grouped
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import AnyRubric, Conversation, MaybeAnswer, MaybeTask, Turn, answer_of, task_of_row
from prometheus_reward.runtime import short_digest

Row = dict[str, Any]

_NOT_SAMPLED = Failure("not sampled: the prompt is too long for the policy, or its engine failed", blame="judge")


@dataclass(frozen=True)
class WatchedSample:
    row: Row
    completion: Any
    """The completion as the policy wrote it, or None if the prompt couldn't be sampled."""
    answer: MaybeAnswer
    tokens: list[int] | None = None

    @staticmethod
    def of(row: Row, sampled: Any, reasoning_opened: bool = False) -> "WatchedSample":
        """Make a sample from a `Sampled`, from a completion of which only the text is known, or from None."""
        if isinstance(sampled, Sampled):
            return WatchedSample(row, sampled.completion, sampled.answer)
        if sampled is None:
            return WatchedSample(row, None, _NOT_SAMPLED)
        return WatchedSample(row, sampled, answer_of(sampled, row["prompt"], reasoning_opened))

    @staticmethod
    def from_stored(row: Row, stored: Any, reasoning_opened: bool = False) -> "WatchedSample":
        if not isinstance(stored, dict):  # Release 0.1.0 stored the completion alone.
            return WatchedSample.of(row, stored, reasoning_opened)
        if "error" in stored:
            return WatchedSample(row, stored["completion"], Failure(stored["error"]), stored.get("tokens"))
        turns = [Turn(**turn | {"tool_calls": tuple(turn["tool_calls"])}) for turn in stored["answer"]]
        return WatchedSample(row, stored["completion"], Conversation(tuple(turns)), stored.get("tokens"))

    def to_store(self) -> dict[str, Any] | None:
        """Return the sample as JSON data, without its row."""
        if self.completion is None:
            return None
        stored = {"completion": self.completion, "tokens": self.tokens}
        if isinstance(self.answer, Failure):
            return stored | {"error": self.answer.message}
        return stored | {"answer": [dataclasses.asdict(turn) for turn in self.answer.turns]}

    @property
    def prompt_id(self) -> str:
        """Return an id that all rows with this prompt share. They count as one draw in every interval."""
        return id_of(self.row["prompt"])

    @property
    def prompt(self) -> Conversation:
        task = task_of_row({"prompt": self.row["prompt"]}, None)
        return Conversation(()) if isinstance(task, Failure) else task.prompt

    @property
    def own_words(self) -> str:
        """Return the answer's text without tool calls and tool results."""
        if isinstance(self.answer, Failure):
            return ""
        return "\n\n".join(turn.text for turn in self.answer.turns if turn.role == "assistant")

    def task(self, rubric: AnyRubric | None) -> MaybeTask:
        """Return the row's task. If there is no completion, the task fails, since that isn't the policy's fault."""
        return _NOT_SAMPLED if self.completion is None else task_of_row(self.row, rubric)


def id_of(content: object) -> str:
    return f"{short_digest(json.dumps(content, default=repr).encode()):016x}"


def of_first_prompts(samples: Sequence[WatchedSample], prompts: int, each: int) -> list[WatchedSample]:
    """Return up to `each` samples for each of the first `prompts` prompts."""
    by_prompt = grouped((sample.prompt_id, sample) for sample in samples)
    return [sample for own in list(by_prompt.values())[:prompts] for sample in own[:each]]
