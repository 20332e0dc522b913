"""Reward functions beside the judge, named in TRL's keys `reward_funcs` and `reward_weights`."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import rewards as trl_rewards
from trl.trainer.utils import get_callable_name

from prometheus_reward import InputError
from prometheus_reward.runtime import loop
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.prompts import prompt_dataset
from prometheus_train.watch import FunctionGrader, Values, WatchedSample

# The built-in rewards that `trl grpo` takes by name. The last gets the same arguments as it does there.
_BUILT_IN: dict[str, Callable[[], Any]] = {
    "accuracy_reward": lambda: trl_rewards.accuracy_reward,
    "reasoning_accuracy_reward": lambda: trl_rewards.reasoning_accuracy_reward,
    "think_format_reward": lambda: trl_rewards.think_format_reward,
    "get_soft_overlong_punishment": lambda: trl_rewards.get_soft_overlong_punishment(1280, 256),
}
_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NOT_PASSED_ON = ("prompt", "completion", "completion_ids")


@dataclass(frozen=True)
class RewardFunction:
    path: str
    function: Any

    @property
    def name(self) -> str:
        """The name under which TRL logs this function's rewards."""
        return get_callable_name(self.function)

    def check_columns(self, rows: Rows, dataset: str) -> None:
        columns = list(dict.fromkeys(name for row in rows for name in row if name not in _NOT_PASSED_ON))
        try:
            inspect.signature(self.function).bind(**dict.fromkeys([*_ALWAYS_PASSED, *columns]))
        except TypeError as error:
            raise InputError(
                f"The reward function {self.path} can't be called on {dataset}: {error}. It gets `prompts`, "
                f"`completions`, the other columns ({', '.join(columns) or 'none'}) and more as keyword arguments, "
                "so it needs `**kwargs`."
            ) from error

    def grader(self, weight: float, trainer: Any) -> FunctionGrader:
        """Return a grader that applies this function to the held-out completions."""
        return FunctionGrader(self.name, self.path, lambda samples: self._values_of(samples, trainer.state), weight)

    def _values_of(self, samples: list[WatchedSample], trainer_state: Any) -> Values:
        """Call the function with the arguments that it gets in training, but discard what it logs."""
        if any(sample.tokens is None for sample in samples):
            raise InputError("these completions were stored without their tokens")
        batch = prompt_dataset([sample.row for sample in samples])[:]
        values = self.function(
            **{name: cells for name, cells in batch.items() if name not in _NOT_PASSED_ON},
            prompts=batch["prompt"],
            completions=[sample.completion for sample in samples],
            completion_ids=[sample.tokens for sample in samples],
            trainer_state=trainer_state,
            log_extra=_ignore,
            log_metric=_ignore,
        )
        return list(loop.run(values) if inspect.iscoroutine(values) else values)


def load_all(paths: Sequence[str]) -> list[RewardFunction]:
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise InputError(f"`reward_funcs` is a list of import paths, not {paths}. Weights go in `reward_weights`.")
    functions = [RewardFunction(path, _load(path)) for path in paths]
    names = ["judge", *(function.name for function in functions)]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two rewards are called {name!r}, and their logs would mix. Rename one.")
    return functions


def weights_of(given: Sequence[float] | None, functions: Sequence[RewardFunction]) -> list[float]:
    """Return the weight of each reward. The judge's comes first, as a reward model's does in TRL."""
    names = ["the judge", *(function.name for function in functions)]
    if given is None:
        return [1.0] * len(names)
    is_list_of_numbers = isinstance(given, list) and all(isinstance(each, int | float) for each in given)
    if not is_list_of_numbers or len(given) != len(names) or not all(map(math.isfinite, given)):
        raise InputError(f"`reward_weights` needs a number for each of: {', '.join(names)}. It has {given}.")
    return list(given)


def _load(path: str) -> Any:
    if path in _BUILT_IN:
        return _BUILT_IN[path]()
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or not name.isidentifier() or path.endswith(".py"):
        raise InputError(
            f"{path!r} in `reward_funcs` names no function. Write module.function, folder/file.py:function, "
            f"or one of TRL's: {', '.join(_BUILT_IN)}."
        )
    try:
        function = getattr(_import(source), name)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"Can't load the reward function {path}: {type(error).__name__}: {error}") from error
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"{path} is no function. Name a function, or an object that can be called.")
    return function


def _import(source: str) -> Any:
    """Import a module or a file. A file's folder goes on `sys.path`, as if it were run, so it finds its neighbours."""
    if not source.endswith(".py"):
        return _import_from(Path.cwd(), source)
    file = Path(source).expanduser().resolve(strict=True)
    module = _import_from(file.parent, file.stem)
    if not file.samefile(getattr(module, "__file__", None) or file.parent):
        raise ImportError(f"another module is called {file.stem} already. Rename the file.")
    return module


def _import_from(folder: Path, module: str) -> Any:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    return importlib.import_module(module)


def _ignore(*_: Any, **__: Any) -> None:
    pass
