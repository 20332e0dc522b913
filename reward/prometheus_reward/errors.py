"""Expected failures. Each message gives the cause and the fix."""

from dataclasses import dataclass


class InputError(ValueError):
    """Wrong usage or input. The commands exit with status 2."""


class SettingNeeded(InputError):
    """The input can be read in two ways that give different rewards. It stops the job, since other rows share it."""


class JudgeError(RuntimeError):
    """The job can't go on. The commands exit with status 1."""


class JudgeUnavailable(JudgeError):
    """The judge gave no usable answer before the deadline."""


@dataclass(frozen=True)
class Failure:
    """One row's failure, passed as a value so that its neighbours carry on."""

    message: str
    label_mass: float | None = None
    """Set where the judge was read, but put too little on the labels."""
    engines_fault: bool = False
    """The server or the model in this process failed. That says nothing about the row, which mustn't pay for it."""
