"""The pass that gives a rollout's log-probabilities under the policy that sampled it."""

from typing import Any

from prometheus_train.overridden import overridden
from prometheus_train.safeguards.head_starts import ByReward, HeadStarts
from prometheus_train.safeguards.rollouts import Batch


class OldPolicyPass(HeadStarts):
    """A mixin for `trl.GRPOTrainer`, which skips that pass if a rollout gets one update right after it was sampled."""

    _old_policy: Batch | None = None
    """What the pass adds to the rollout that is being made. None if we leave the pass to TRL."""
    _is_old_policy_next = False

    def _needs_old_policy(self) -> bool:
        return False

    def _run_old_policy(self, *args: Any, **kwargs: Any) -> Batch:
        """A subclass may take more from the pass."""
        log_probs, _, _ = super()._get_per_token_logps_and_entropies(*args, **kwargs)  # type: ignore[misc]
        return {"old_per_token_logps": log_probs}

    def _old_policy_outputs(self, *args: Any, **kwargs: Any) -> Batch:
        """A subclass may have them already."""
        return self._run_old_policy(*args, **kwargs)

    def _run_rollout(self: Any, rows: list[Any], head_starts: ByReward | None) -> Batch:
        if not self._needs_old_policy():
            return super()._run_rollout(rows, head_starts)
        # With more iterations than one update has steps, TRL runs the pass. It uses the number for nothing else here.
        with overridden(self, num_iterations=self.args.gradient_accumulation_steps + 1, _old_policy={}):
            return super()._run_rollout(rows, head_starts) | self._old_policy

    def _generate(self, prompts: list[Any]) -> Any:
        generated = super()._generate(prompts)
        self._is_old_policy_next = self._old_policy is not None  # TRL runs it first, and then the reference.
        return generated

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_old_policy_next:
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)  # type: ignore[misc]
        self._is_old_policy_next = False
        self._old_policy = self._old_policy_outputs(*args, **kwargs)
        return self._old_policy["old_per_token_logps"], None, None
