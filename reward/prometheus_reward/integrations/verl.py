"""verl's reward function. It imports nothing of verl's; `verl_manager` gives it the prompt and the sampled tokens."""

import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.integrations.labels import columns_in_label
from prometheus_reward.judge import Judge
from prometheus_reward.rewards import BaseJudgeReward, SampleReward
from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS, is_blank

SAMPLED = "prometheus_reward_sampled"
"""The key of `extra_info` under which the reward manager passes the answer as the policy's tokenizer tells it."""

_JUDGE_OPTIONS = [option.name for option in fields(Judge)]
_REWARD_OPTIONS = [name for name in inspect.signature(BaseJudgeReward).parameters if name not in ("judge", "name")]
_NO_PROMPT = (
    "verl gave the reward no prompt, and an answer can't be judged without it. Use our reward manager "
    "(prometheus_reward.integrations.verl_manager), or copy each row's whole prompt into extra_info['prompt']."
)


async def compute_score(
    data_source: Any = None,
    solution_str: str = "",
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    *,
    use_reference: bool = True,
    reward_router_address: Any = None,
    reward_model_tokenizer: Any = None,
    **reward_kwargs: Any,
) -> dict[str, float]:
    """One sample's `score`, with `failed`, `unjudged`, `with_appeals`, and the reward under each of several rubrics.

    Args:
        ground_truth: The reference answer, a checklist, or a mapping with either.
        extra_info: The row's `prompt`, and any of the columns that `JudgeReward` reads. These win over `ground_truth`.
        use_reference: False keeps a `ground_truth` that is no reference answer from the judge.
        reward_router_address, reward_model_tokenizer: Unused. verl passes them if it also runs a reward model.
        reward_kwargs: The options of `Judge`, which needs a `url`, and those of `JudgeReward`.
    """
    reward = _reward_for(json.dumps(plain(reward_kwargs), default=str))
    given = {name: cell for name, cell in plain(extra_info or {}).items() if not is_blank(cell)}
    row = _with_label(given, columns_in_label(plain(ground_truth), use_reference))
    row["prompt"] = given.get("prompt") or given.get("raw_prompt")
    if not row["prompt"]:
        raise InputError(_NO_PROMPT)
    scored = await reward.score(row, solution_str, given.get(SAMPLED))
    return {"score": scored.reward, **scored.logs}


def _with_label(given: dict[str, Any], of_label: dict[str, Any]) -> dict[str, Any]:
    """The label's rubric and reference count only where the row has none under any name."""
    row = dict(given)
    for names in (RUBRIC_COLUMNS, REFERENCE_COLUMNS):
        if given.keys().isdisjoint(names):
            row |= {name: of_label[name] for name in names if name in of_label}
    return row


def plain(value: Any) -> Any:
    """With lists and dicts in place of numpy's arrays and Hydra's containers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


@functools.cache
def _reward_for(options_as_json: str) -> SampleReward:
    """One for each worker, so that its calls share batches."""
    options = json.loads(options_as_json)
    if unknown := options.keys() - {*_JUDGE_OPTIONS, *_REWARD_OPTIONS}:
        known = ", ".join([*_JUDGE_OPTIONS, *_REWARD_OPTIONS, "use_reference"])
        raise InputError(f"`reward_kwargs` has the unknown option {min(unknown)!r}. The options are: {known}.")
    if not options.get("url"):
        raise InputError("`reward_kwargs` needs the `url` of a judge, as `prometheus-reward serve` starts one.")
    judge = Judge(**{name: value for name, value in options.items() if name in _JUDGE_OPTIONS})
    return SampleReward(judge, **{name: value for name, value in options.items() if name in _REWARD_OPTIONS})
