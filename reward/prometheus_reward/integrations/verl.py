"""verl's reward function. It imports nothing of verl's; `verl_manager` gives it the prompt and the sampled tokens."""

import functools
import inspect
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.integrations.labels import with_label
from prometheus_reward.judge import Judge
from prometheus_reward.private_names import ray_jobs
from prometheus_reward.rewards import BaseJudgeReward, SampleNotJudged, SampleReward

logger = logging.getLogger(__name__)

SAMPLED = "prometheus_reward_sampled"
"""The key of `extra_info` under which the reward manager passes the answer that it read from the sampled tokens."""

_JUDGE_OPTIONS = [option.name for option in fields(Judge)]
_REWARD_OPTIONS = [name for name in inspect.signature(BaseJudgeReward).parameters if name not in ("judge", "name")]
_NO_PROMPT = (
    "verl gave the reward no prompt, and an answer can't be judged without it. Use our reward manager "
    "(prometheus_reward.integrations.verl_manager), or copy each row's whole prompt into extra_info['prompt']."
)
_SECONDS_FOR_LOGS = 3  # Ray forwards a worker's output to the driver's terminal with a delay.
_stopping = threading.Lock()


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
    """Return one sample's `score`, with `failed`, `unjudged`, `with_appeals` and each weighted rubric's reward.

    Args:
        ground_truth: The reference answer, a checklist, or a mapping with either.
        extra_info: The row's `prompt`, and any of the columns that `JudgeReward` reads. These win over `ground_truth`.
        use_reference: False hides `ground_truth` from the judge, for a dataset in which it isn't a reference answer.
        reward_router_address, reward_model_tokenizer: Unused. verl passes them if it also runs a reward model.
        reward_kwargs: The options of `Judge`, which needs a `url`, and those of `JudgeReward`.
    """
    try:
        reward = _reward_for(json.dumps(plain(reward_kwargs), default=str))
        row = _row(plain(extra_info or {}), plain(ground_truth))
        sampled = row.pop(SAMPLED, None)
        row = with_label(row, "ground_truth", reward.column_map, use_reference)
        scored = await reward.score(row, solution_str, sampled)
    except SampleNotJudged:
        raise
    except (InputError, JudgeError) as error:
        stop_run(error)  # verl would only drop this sample, and train on.
        raise
    return {"score": scored.reward, **scored.logs}


def _row(extra_info: dict[str, Any], ground_truth: Any) -> dict[str, Any]:
    """Return a row whose columns are the keys of `extra_info`. The dataset's paths, as `extra_info.KEY`, work too."""
    prompt = extra_info.get("prompt") or extra_info.get("raw_prompt")
    if not prompt:
        raise InputError(_NO_PROMPT)
    as_in_dataset = {"extra_info": extra_info, "reward_model": {"ground_truth": ground_truth}}
    return as_in_dataset | extra_info | {"prompt": prompt, "ground_truth": ground_truth}


def plain(value: Any) -> Any:
    """Return the value with lists and dicts in place of numpy's arrays and Hydra's containers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value


@functools.cache
def _reward_for(options_as_json: str) -> SampleReward:
    """Return the reward with these options. A worker makes it only once, so that its calls share batches."""
    options = json.loads(options_as_json)
    if unknown := options.keys() - {*_JUDGE_OPTIONS, *_REWARD_OPTIONS}:
        known = ", ".join([*_JUDGE_OPTIONS, *_REWARD_OPTIONS, "use_reference"])
        raise InputError(f"`reward_kwargs` has the unknown option {min(unknown)!r}. The options are: {known}.")
    if not options.get("url"):
        raise InputError("`reward_kwargs` needs the `url` of a judge, as `prometheus-reward serve` starts one.")
    judge = Judge(**{name: value for name, value in options.items() if name in _JUDGE_OPTIONS})
    return SampleReward(judge, **{name: value for name, value in options.items() if name in _REWARD_OPTIONS})


def stop_run(cause: Exception) -> None:
    """Send SIGTERM to the driver of this worker's own job, which ends the job. Outside a Ray worker it does nothing."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        return
    if not _stopping.acquire(blocking=False):  # Every waiting sample raises, and one signal is enough.
        return
    logger.error("Stopping the run, which can't get rewards: %s", cause)
    job_id = ray.get_runtime_context().get_job_id()
    [job] = [each for each in ray_jobs() if each["JobID"] == job_id]
    on_drivers_machine = {f"node:{job['DriverIPAddress']}": 0.001}
    ray.remote(num_cpus=0, resources=on_drivers_machine)(_terminate).remote(job["DriverPid"])


def _terminate(process_id: int) -> None:
    time.sleep(_SECONDS_FOR_LOGS)
    os.kill(process_id, signal.SIGTERM)
