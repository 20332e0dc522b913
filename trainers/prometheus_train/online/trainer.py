"""What PPO, GRPO and RLOO do with each rollout: sample, submit to the judge, collect rewards, compute advantages."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prometheus_reward import AsyncJudgeReward, JudgeError, JudgeReward
from prometheus_reward.errors import SettingNeeded
from prometheus_reward.rewards import BaseJudgeReward
from prometheus_train.internals import Batch, CallRewards, Generated, OnlineHooks, Row, overridden
from prometheus_train.online import checkpoints, preflight, rollouts
from prometheus_train.online.prefetch import Prefetcher
from prometheus_train.online.rollouts import Rollout
from prometheus_train.placement import Placement
from prometheus_train.schedule import ScheduleCallback


class OnlineTrainer(Placement, OnlineHooks):
    """The base of our online trainers. Each also derives from a TRL trainer, which generates, logs and optimizes."""

    rollout: Rollout | None = None
    """The rollout that is being scored, or that was scored last."""
    _step_end: checkpoints.StepEnd | None = None

    def run_rollout(self, rows: list[Any]) -> Batch:
        """Turn a batch of rows into the tensors to train or evaluate on. TRL calls this whenever it needs new ones."""
        rollout = self.rollout = self.prefetcher.current(rows) if self._prefetches else Rollout(rows)

        # 1 and 2: sample and submit. Environments must first be reset, so with them `completions_to_score` does this.
        if not getattr(self, "environment_factories", None):
            self.sample_and_submit(rollout, self.prompts_of(rollout.rows))
        if self._prefetches:
            upcoming = self.prefetcher.upcoming()
            # After the last rollout it only goes into the checkpoint, in case the run resumes with more steps.
            self.sample_and_submit(upcoming, self.prompts_of(upcoming.rows), self.prefetcher.has_another_rollout)

        # 3: collect. TRL runs the reference model, and then waits for the judge in `collect_rewards`.
        batch = self.score_with_trl(rollout.rows) | rollout.old_policy

        # 4: advantages.
        return self.with_advantages(batch, rollout)

    def sample_and_submit(self, rollout: Rollout, prompts: list[Any], will_be_scored: bool = True) -> None:
        """Take each step that the rollout hasn't had yet. A prefetched one has had them all."""
        if not rollout.is_sampled:
            rollouts.sample(self, rollout, prompts)
        # A judge in this process would compete with the policy for the GPU, so it starts only in `collect_rewards`.
        for reward in self.served_rewards if will_be_scored else ():
            reward.submit(rollout.sampled, rollout.columns | {"trainer_state": self.state})
        if not rollout.old_policy:
            rollout.old_policy = self.run_old_policy(rollout)

    def run_old_policy(self, rollout: Rollout) -> Batch:
        """Return what the loss needs from the policy that sampled the rollout, beyond what TRL computes itself."""
        if not self._prefetches:
            return {}
        return {"old_per_token_logps": self.policy_log_probs(rollout.rows, rollout.generated)}

    def completions_to_score(self, prompts: list[Any]) -> tuple[Generated, Tensor | None]:
        assert self.rollout is not None
        self.sample_and_submit(self.rollout, prompts)
        return self.rollout.generated, self.rollout.old_policy.get("old_per_token_logps")

    def collect_rewards(self, call_rewards: CallRewards) -> Tensor:
        """Wait for the judge, and call the other reward functions. The result is [rows of all ranks, functions]."""
        assert self.rollout is not None
        sampled = self.rollout.sampled
        functions = [
            functools.partial(each.collect, sampled) if _is_plain_judge_reward(each) else each
            for each in self.reward_funcs
        ]
        with overridden(self, reward_funcs=functions), sampled.visible_to_wrapped_rewards():
            rewards = call_rewards(sampled.prompts, sampled.completions)
        if sampled.needs_groups:  # A wrapped reward shows itself only now, which is still before the first update.
            preflight.check_group_sizes(self.args)

        # An unjudged row loses all its rewards, since beside another one TRL would count the missing reward as 0.
        unjudged = self.accelerator.gather(torch.tensor(sampled.unjudged, device=rewards.device))
        self.rollout.failed = self.accelerator.gather(torch.tensor(sampled.failed, device=rewards.device))
        self.rollout.rewards = rewards.masked_fill(unjudged[:, None], torch.nan)
        return self.rollout.rewards

    def with_advantages(self, batch: Batch, rollout: Rollout) -> Batch:
        """Return the batch with the algorithm's advantages. It comes with those that TRL computed within each group."""
        raise NotImplementedError

    def check_algorithm(self, reward: BaseJudgeReward) -> None:
        """Refuse, or warn of, those settings of the algorithm that go badly with a judge's rewards."""

    def sample_rows(self, rows: Sequence[Row]) -> Rollout:
        """Sample a completion for each row as in training, without scoring it. Every rank must call it."""
        rollout = Rollout(list(rows))
        rollouts.sample(self, rollout, [row["prompt"] for row in rows])
        return rollout

    def own_share(self, of_all_ranks: Tensor) -> Tensor:
        return of_all_ranks.chunk(self.accelerator.num_processes)[self.accelerator.process_index]

    @property
    def served_rewards(self) -> list[BaseJudgeReward]:
        return [reward for reward in self.reward_funcs if _is_plain_judge_reward(reward) and reward.judge.url]

    @functools.cached_property
    def prefetcher(self) -> Prefetcher:
        return Prefetcher(self)

    @property
    def _prefetches(self) -> bool:
        return self.prefetcher.is_on and self.model.training

    # Starting and stopping

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Check the judge rewards, train, and save a checkpoint if the judge fails."""
        preflight.check(self)
        self.prefetcher = Prefetcher(self)
        self.remove_callback(ScheduleCallback)  # An earlier call may have added it.
        self.add_callback(ScheduleCallback)
        try:
            return super().train(*args, **kwargs)
        except (JudgeError, SettingNeeded):
            self._cancel_judging()
            if self.state.global_step > 0:
                checkpoints.save_last_step(self, self._step_end)
            raise
        finally:
            self._cancel_judging()

    def _cancel_judging(self) -> None:
        for rollout in (self.rollout, self.prefetcher.waiting):
            if rollout and rollout.is_sampled:
                rollout.sampled.cancel_submissions()

    def note_step_end(self) -> None:
        self._step_end = checkpoints.StepEnd.of(self)

    def save_extra_state(self, checkpoint: str) -> None:
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
        checkpoints.save_rollouts(self, checkpoint)

    def load_extra_state(self, checkpoint: str) -> None:
        checkpoints.load_rollouts(self, checkpoint)


def _is_plain_judge_reward(function: Any) -> bool:
    """A wrapper or a subclass may change the rows, so it is called like any other reward function."""
    return type(function) in (JudgeReward, AsyncJudgeReward)
