"""`rollouts_ahead`: the judge works on the next rollout while the policy trains on the last.

TRL samples, runs the old policy, asks for rewards and computes advantages in one method. So we call that twice for a
rollout. The first call stops after the old-policy pass, and leaves a draft. The second, one rollout later, takes the
draft's tokens and log-probabilities in place of new ones, and runs to the end.
"""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from accelerate.utils import send_to_device

from prometheus_reward import InputError
from prometheus_reward.runtime import Ranks, digest
from prometheus_train.overridden import overridden
from prometheus_train.safeguards.head_starts import ByReward, cancel
from prometheus_train.safeguards.old_policy import OldPolicyPass
from prometheus_train.safeguards.rollouts import Batch
from prometheus_train.safeguards.upcoming_prompts import UpcomingPrompts

logger = logging.getLogger(__name__)

_KEYS_THAT_SHAPE_A_DRAFT = (
    *("max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
    *("chat_template_kwargs", "use_vllm", "pad_to_multiple_of", "mask_truncated_completions"),
)


@dataclass
class _Draft:
    """This rank's part of a rollout that has no rewards yet."""

    number: int
    rows: list[Any]
    origin: str
    """A digest of the rows and the settings that it was sampled from."""
    generated: Any = None
    old_policy: Batch | None = None
    head_starts: ByReward = field(default_factory=dict)


class _Drafted(Exception):
    """Stops TRL's method after the old-policy pass."""


class RolloutsAhead(OldPolicyPass):
    """A mixin for `trl.GRPOTrainer`, beside `Checkpoints`."""

    _ahead: _Draft | None = None
    """The one that the policy will train on next."""
    _draft: _Draft | None = None
    """The one that TRL's method is working on."""
    _upcoming: UpcomingPrompts | None = None

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._samples_ahead:
            self._check_sampling_ahead()
        self._ahead = None
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._upcoming = None
            if self._ahead:
                cancel(self._ahead.head_starts)

    @property
    def _samples_ahead(self: Any) -> bool:
        return bool(getattr(self.args, "rollouts_ahead", 0))  # TRL's own config has no such key.

    def _check_sampling_ahead(self: Any) -> None:
        if self.environment_factories:
            raise InputError(
                "The next rollout would reset the environments before the last is scored. Set `rollouts_ahead` to 0."
            )
        if not self._served_rewards:
            logger.warning(
                "`rollouts_ahead` saves no time here. Only a `JudgeReward` with a served judge works while the policy "
                "trains, and only if it is itself in `reward_funcs`."
            )

    # A rollout's way

    def _generate_and_score_completions(self: Any, inputs: list[Any]) -> Batch:
        if not (self._samples_ahead and self.model.training):
            return super()._generate_and_score_completions(inputs)

        number = self._step // self._steps_per_rollout
        drafts = {self._ahead.number: self._ahead} if self._ahead else {}
        try:
            if number not in drafts:
                drafts[number] = self._sample(number, inputs, to_judge=True)
            if number + 1 not in drafts:
                # At the run's end it only goes into the checkpoint, so that an extended run matches a longer one.
                drafts[number + 1] = self._sample(number + 1, self._rows_of(number + 1), not self._is_last_rollout)
            batch = self._finish(drafts[number])
            self._ahead = drafts.pop(number + 1)
            return batch
        finally:
            for draft in drafts.values():
                cancel(draft.head_starts)

    def _sample(self, number: int, rows: list[Any], to_judge: bool) -> _Draft:
        draft = _Draft(number, rows, self._origin(rows))
        with overridden(self, _draft=draft), suppress(_Drafted):
            self._run_rollout(rows, draft.head_starts if to_judge else None)
        return draft

    def _finish(self, draft: _Draft) -> Batch:
        with overridden(self, _draft=draft):
            return self._run_rollout(draft.rows, draft.head_starts)

    def _rows_of(self: Any, number: int) -> list[Any]:
        self._upcoming = self._upcoming or UpcomingPrompts(self.get_train_dataloader, self._steps_per_rollout)
        return self._upcoming.of_rollout(number)

    @property
    def _is_last_rollout(self: Any) -> bool:
        accumulation = self.args.gradient_accumulation_steps
        left_in_run = (self.state.max_steps - self.state.global_step) * accumulation - self._step % accumulation
        return left_in_run <= self._steps_per_rollout - self._step % self._steps_per_rollout

    # Inside TRL's method

    def _needs_old_policy(self) -> bool:
        return self._draft is not None

    def _sample_tokens(self, prompts: list[Any]) -> Any:
        if self._draft is None:
            return super()._sample_tokens(prompts)
        if self._draft.generated is None:
            self._draft.generated = super()._sample_tokens(prompts)
        return self._draft.generated

    def _old_policy_outputs(self, *args: Any, **kwargs: Any) -> Batch:
        if self._draft is None:
            return super()._old_policy_outputs(*args, **kwargs)
        if self._draft.old_policy is None:
            self._draft.old_policy = super()._old_policy_outputs(*args, **kwargs)
            raise _Drafted
        return self._draft.old_policy

    # Checkpoints. The policy that sampled a draft is gone, so it couldn't be sampled again.

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        if draft := self._ahead:
            self._save_for_rank(output_dir, "ahead", [draft.number, draft.origin, draft.generated, draft.old_policy])

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint is None or not self._samples_ahead or not (stored := self._load_for_rank(checkpoint, "ahead")):
            return
        number, origin, generated, old_policy = stored
        rows = self._rows_of(number)
        if all(Ranks().gather([origin == self._origin(rows)])):  # Otherwise the run has other rows or settings now.
            self._ahead = _Draft(number, rows, origin, generated, send_to_device(old_policy, self.accelerator.device))

    def _origin(self: Any, rows: list[Any]) -> str:
        settings = [getattr(self.args, key) for key in _KEYS_THAT_SHAPE_A_DRAFT]
        return digest(json.dumps([rows, settings], default=repr).encode()).hex()
