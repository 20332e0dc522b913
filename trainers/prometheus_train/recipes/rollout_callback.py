"""Watching an online run that has no held-out prompts, through the completions that it trains on."""

import math
from typing import Any

from prometheus_reward.runtime import Ranks
from prometheus_train.recipes.watch_callback import MOST_EVALUATIONS, WatchCallback, samples_of
from prometheus_train.watch import Sample, Watch, of_first_prompts

_MIN_PROMPTS = 16
_MOST_SAMPLES = 512
_SAMPLES_OF_A_PROMPT = 2


class RolloutCallback(WatchCallback):
    def __init__(self, trainer: Any, watch: Watch, every: int | None) -> None:
        super().__init__(trainer, watch)
        self._every = every
        self._collected: list[Sample] = []
        """This rank's, since the last evaluation."""
        self._last_rollout: object = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._collect()
        every = self._every or math.ceil(state.max_steps / MOST_EVALUATIONS)
        if state.global_step % every and state.global_step < state.max_steps:
            return
        samples = Ranks().gather(self._collected)
        if len({sample.prompt_id for sample in samples}) >= _MIN_PROMPTS:
            self._collected = []
            with self._rng_restored():
                self._watch.evaluate(state.global_step, samples)

    def _collect(self) -> None:
        """The first evaluation gets the earliest samples, to stand for the starting policy, and the rest the latest."""
        rollout = self._trainer.rollout  # It is None while a resumed run trains on a stored rollout.
        if rollout is self._last_rollout:
            return
        self._last_rollout = rollout
        most = math.ceil(_MOST_SAMPLES / Ranks().size)
        collected = self._collected + of_first_prompts(samples_of(rollout), most, _SAMPLES_OF_A_PROMPT)
        self._collected = collected[-most:] if self._watch.history.evaluations else collected[:most]
