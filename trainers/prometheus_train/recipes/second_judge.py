"""The keys of the second judge, which checks a run and gives no reward. They may change when a run resumes."""

from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from prometheus_reward import InputError, Judge
from prometheus_reward.rows import AnyRubric, RubricChoice
from prometheus_train.recipes.arguments import JUDGE_OPTIONS, recipe_key
from prometheus_train.setting import setting
from prometheus_train.watch import JudgeGrader

# Both judges get the same answers, from which the reasoning has been removed already.
_OPTIONS = [option for option in JUDGE_OPTIONS if option.name != "reasoning_opened"]
_PROMPTING_OPTIONS = ("feedbacks", "layout", "discount_appeals")  # These can be applied to the reward's own model.
_OWN_DEFAULTS = {"deadline": 60.0}  # It is short, since training waits and the next evaluation tries again.
_OptionKeys: Any = make_dataclass(
    "_OptionKeys",
    [
        (
            f"second_{recipe_key(option.name)}",
            option.metadata["flag_type"],
            setting(_OWN_DEFAULTS.get(option.name, option.default), f"The second judge's {recipe_key(option.name)}."),
        )
        for option in _OPTIONS
    ],
)


@dataclass
class SecondJudgeArguments(_OptionKeys):
    second_rubric: str | None = setting(
        None, "The second judge's rubric (default: the reward's). With no second model, the reward's judge uses it."
    )
    second_rubrics: str | None = setting(None, "The second judge's rubrics, with their weights.")

    def build(self, judge: Judge, rubric: AnyRubric | None, seed: int, has_heldout_rows: bool) -> JudgeGrader | None:
        """Return the second judge, not yet loaded, or None if no key is set. `judge` and `rubric` are the reward's."""
        given = [key.name for key in fields(self) if getattr(self, key.name) != key.default]
        if not given:
            return None
        if not has_heldout_rows:
            raise InputError("The second judge grades held-out prompts. Name some in `heldout_dataset_name`.")
        try:
            choice = RubricChoice(self.second_rubric, self.second_rubrics)
            rubric = choice.load() if choice.name else rubric
            options = {each.name: getattr(self, f"second_{recipe_key(each.name)}") for each in _OPTIONS}
            own = Judge(seed=seed, **options)  # This checks the options' values.
        except InputError as error:
            raise InputError(f"In the second judge's keys: {error}") from error
        if own.model or own.url:
            return JudgeGrader(own, rubric)
        for key in given:
            if key.startswith("second_judge_"):
                raise InputError(f"`{key}` needs a model. Name it in `second_judge` or `second_judge_url`.")
        settings = {name: options[name] for name in _PROMPTING_OPTIONS if options[name] is not None}
        return JudgeGrader(judge, rubric, other_settings=settings)
