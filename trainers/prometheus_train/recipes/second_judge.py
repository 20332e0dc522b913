"""The keys of the second judge, which never gives reward. They may change between two starts of a run."""

from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from prometheus_reward import InputError, Judge
from prometheus_reward.rows import AnyRubric, RubricChoice
from prometheus_train.recipes.arguments import JUDGE_OPTIONS, recipe_key
from prometheus_train.setting import setting
from prometheus_train.watch import JudgeGrader

# Both judges get the same answers, whose reasoning is gone already.
_OPTIONS = [option for option in JUDGE_OPTIONS if option.name != "reasoning_opened"]
_OWN_DEFAULTS = {"deadline": 60.0}  # Training waits meanwhile, and the next evaluation tries again anyway.
_OptionKeys: Any = make_dataclass(
    "_OptionKeys",
    [
        (
            f"second_{recipe_key(option.name)}",
            option.metadata["flag_type"],
            setting(_OWN_DEFAULTS.get(option.name, option.default), f"As {recipe_key(option.name)}, for the second."),
        )
        for option in _OPTIONS
    ],
)


@dataclass
class SecondJudgeArguments(_OptionKeys):
    second_rubric: str | None = setting(
        None, "What the second judge grades by. Default: the reward's rubric. Alone, it is for the reward's judge."
    )
    second_rubrics: str | None = setting(None, "As rubrics, for the second.")

    def build(self, judge: Judge, rubric: AnyRubric | None, seed: int, has_heldout_rows: bool) -> JudgeGrader | None:
        """`judge` and `rubric` are the reward's. Nothing is loaded yet."""
        choice = RubricChoice(self.second_rubric, self.second_rubrics)
        has_own_model = bool(self.second_judge or self.second_judge_url)
        if not has_own_model:
            self._refuse_options()
            if choice.name is None:
                return None
        if not has_heldout_rows:
            raise InputError("The second judge grades held-out prompts. Name some in `heldout_dataset_name`.")
        try:
            return JudgeGrader(self._own(seed) if has_own_model else judge, choice.load() if choice.name else rubric)
        except InputError as error:
            raise InputError(f"In the second judge's keys: {error}") from error

    def _own(self, seed: int) -> Judge:
        return Judge(seed=seed, **{each.name: getattr(self, f"second_{recipe_key(each.name)}") for each in _OPTIONS})

    def _refuse_options(self) -> None:
        for key in fields(_OptionKeys):
            if getattr(self, key.name) != key.default:
                raise InputError(f"`{key.name}` needs a model. Name it in `second_judge` or `second_judge_url`.")
