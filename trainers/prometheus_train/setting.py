"""A dataclass field that declares a recipe's key together with its text for `--help`."""

from dataclasses import field
from typing import Any


def setting(default: Any, help_: str) -> Any:
    return field(default=default, metadata={"help": help_})
