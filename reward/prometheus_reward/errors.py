"""Expected failures. Each message gives the cause and the fix."""

from dataclasses import dataclass
from typing import Literal


class InputError(ValueError):
    """Wrong usage or input. The commands exit with status 2."""


class SettingNeeded(InputError):
    """The input has two readings that give different rewards. This stops the job, since other rows are affected too."""


class JudgeError(RuntimeError):
    """The job can't go on. The commands exit with status 1."""


class JudgeUnavailable(JudgeError):
    """The judge gave no usable answer before the deadline."""


Blame = Literal["row", "completion", "judge"]
"""Where an error lies: in what a group shares (prompt, rubric, reference), in a completion, or with the judge."""


@dataclass(frozen=True)
class Failure:
    """Why one row can't be judged. It is passed on as a value, so that the other rows carry on."""

    message: str
    blame: Blame = "row"
    """Only a failure that is blamed on the completion may lower its reward."""
    label_mass: float | None = None
    """The probability that the judge put on the labels, if the row failed because that was too little."""

    @property
    def reached_judge(self) -> bool:
        """Whether the row was sent to the judge. One that is too long, for example, never is."""
        return self.blame == "judge" or self.label_mass is not None
