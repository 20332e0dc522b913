"""A served judge gets the completions as soon as they exist. TRL would run the old policy and the reference first."""

from typing import Any

from trl import RLOOTrainer

from prometheus_reward import AsyncJudgeReward, JudgeReward
from prometheus_reward.rewards import BaseJudgeReward, HeadStart, Rollout
from prometheus_train.overridden import overridden
from prometheus_train.safeguards.rollouts import Batch, Rollouts, Row

ByReward = dict[BaseJudgeReward, HeadStart]


class HeadStarts(Rollouts):
    """A mixin for TRL's online trainers."""

    _head_starts: ByReward | None = None
    """Of the rollout that is being made. None if no reward will be asked for, as for held-out prompts."""

    @property
    def _served_rewards(self: Any) -> list[BaseJudgeReward]:
        """A wrapper or a subclass may change the rows, and a judge in this process would compete for the device."""
        own = [reward for reward in self.reward_funcs if type(reward) in (JudgeReward, AsyncJudgeReward)]
        return [reward for reward in own if reward.judge.url]

    def _generate_and_score_completions(self, inputs: list[Any]) -> Batch:
        head_starts: ByReward = {}
        try:
            return self._run_rollout(inputs, head_starts)
        finally:
            cancel(head_starts)

    def _run_rollout(self, rows: list[Any], head_starts: ByReward | None) -> Batch:
        with overridden(self, _head_starts=head_starts):
            return super()._generate_and_score_completions(rows)

    def _generate(self: Any, prompts: list[Any]) -> Any:
        generated = super()._generate(prompts)
        if self._head_starts is None:
            return generated
        for reward in self._served_rewards:
            if reward not in self._head_starts:
                rollout = Rollout(prompts, self._sampled, self._head_starts, self.model.training)
                reward.start(rollout, self._columns(generated))
        return generated

    def _columns(self: Any, generated: Any) -> dict[str, Any]:
        """The keyword arguments that TRL will pass to the reward functions, as far as they decide a judgment."""
        rows: list[Row] = self._rows
        columns = {name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
        of_rollout_func = {} if isinstance(self, RLOOTrainer) else generated[6]
        for name, values in of_rollout_func.items():
            columns[name] = values if isinstance(values, list) else [values] * len(rows)
        return columns | {"completion_ids": generated[1], "trainer_state": self.state}


def cancel(head_starts: ByReward) -> None:
    while head_starts:
        _, head_start = head_starts.popitem()
        head_start.work.cancel()
