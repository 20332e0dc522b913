"""verl's reward manager, which adds to `extra_info` what verl's own leaves out: the prompt and the row's columns."""

from typing import Any

import numpy as np
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

from prometheus_reward.engines import AnswerReader, PolicyPrompt
from prometheus_reward.errors import InputError
from prometheus_reward.integrations.verl import SAMPLED, plain, stop_run
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import checked, is_blank

# Entries whose names start like this are verl's own, and not columns of the dataset.
_NOT_COLUMNS = ("__", "multi_modal", "extra_info", "tool_extra_fields", "tools_kwargs", "interaction_kwargs")
_TURNS_OF_ONE_REPLY = 2  # verl counts the prompt as a turn.


class JudgeRewardManager(NaiveRewardManager):
    """A reward manager that hands the whole sample to our `compute_score`, or to a function that wraps it."""

    def __init__(self, config: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        if not config.reward.custom_reward_function.path:
            raise InputError("Set reward.custom_reward_function.path to pkg://prometheus_reward.integrations.verl too.")
        super().__init__(config, tokenizer, *args, **kwargs)
        self._reader = AnswerReader(tokenizer, [tokenizer.eos_token_id])

    async def run_single(self, data: Any) -> dict[str, Any]:
        sequences = len(data)
        data = data[-1:]
        columns, tensors = data[0].non_tensor_batch, data[0].batch
        if sequences > 1 or columns.get("__num_turns__", 0) > _TURNS_OF_ONE_REPLY:
            error = InputError(
                "This rollout has several turns, but verl doesn't tell a reward which tokens the policy wrote. The "
                "judge would take a tool's output for the policy's words, so only single turns are supported."
            )
            stop_run(error)
            raise error
        # The samples of a prompt share one `extra_info`, so this one gets a copy. verl expects it in an array.
        extra_info = self._with_the_sample(dict(columns.get("extra_info") or {}), columns, tensors)
        data.non_tensor_batch = data.non_tensor_batch | {"extra_info": np.array([extra_info])}
        return await super().run_single(data)

    def _with_the_sample(self, extra_info: dict[str, Any], columns: dict[str, Any], tensors: Any) -> dict[str, Any]:
        added = {name: cell for name, cell in columns.items() if not name.startswith(_NOT_COLUMNS)}
        added = {name: cell for name, cell in added.items() if not is_blank(cell) or name not in extra_info}
        if "raw_prompt" in columns:
            added["prompt"] = plain(columns["raw_prompt"])

        is_token = tensors["attention_mask"].bool()
        prompt_length = len(tensors["prompts"])
        prompt_ids = tensors["prompts"][is_token[:prompt_length]].tolist()
        ids = tensors["responses"][is_token[prompt_length:]].tolist()
        text = self.tokenizer.decode(ids, skip_special_tokens=True)  # verl passes the reward this same text.
        shown = PolicyPrompt(added.get("prompt", []))
        answer = checked("completion", self._reader.read, shown, prompt_ids, ids, [1] * len(ids), text)
        return extra_info | added | {SAMPLED: Sampled(text, answer), "completion_ids": ids}
