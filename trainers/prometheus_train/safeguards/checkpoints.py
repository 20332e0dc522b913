"""Checkpoints from which a run goes on as if it had never stopped, also when the judge fails in mid-step."""

import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from prometheus_reward.runtime import Ranks
from prometheus_train.rank_zero import on_rank_zero

logger = logging.getLogger(__name__)

_ATTRIBUTES_OF_PROGRESS = ("_step", "_buffered_inputs", "_ahead")


@dataclass(frozen=True)
class _StepEnd:
    """What a checkpoint holds, and the next step changes before its update."""

    attributes: dict[str, Any]
    cpu_rng: Tensor
    cuda_rng: Tensor | None


class Checkpoints:
    """A mixin for TRL's online trainers."""

    _step_end: _StepEnd | None = None

    # When the judge fails

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._note_step_end()  # Evaluation asks the judge too.
        super()._maybe_log_save_evaluate(*args, **kwargs)  # type: ignore[misc]
        self._note_step_end()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)  # type: ignore[misc]
        self._note_step_end()

    def _note_step_end(self: Any) -> None:
        attributes = {name: getattr(self, name) for name in _ATTRIBUTES_OF_PROGRESS if hasattr(self, name)}
        on_cuda = self.accelerator.device.type == "cuda"
        self._step_end = _StepEnd(attributes, torch.get_rng_state(), torch.cuda.get_rng_state() if on_cuda else None)

    def _save_last_step(self: Any) -> None:
        """`JudgeReward` raises on all ranks at once and before the update, so all can save the last good weights."""
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        if not on_rank_zero((checkpoint / "trainer_state.json").exists):
            self._return_to_step_end()
            self._save_checkpoint(self.model, trial=None)
            self.accelerator.wait_for_everyone()
        logger.warning("The run can resume from %s.", checkpoint)

    def _return_to_step_end(self) -> None:
        if step_end := self._step_end:
            vars(self).update(step_end.attributes)
            torch.set_rng_state(step_end.cpu_rng)
            if step_end.cuda_rng is not None:
                torch.cuda.set_rng_state(step_end.cuda_rng)

    # Between a rollout's updates. The policy has changed, and couldn't sample that rollout again.

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        batches = self._buffered_inputs if self._step % self._steps_per_rollout else []
        self._save_for_rank(output_dir, "rollout", [self._step, batches, *self._settings_of_batches])

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint is None or not (stored := self._load_for_rank(checkpoint, "rollout")):
            return
        step, batches, *settings = stored
        if not settings or settings == self._settings_of_batches:  # Release 0.1.0 stored none.
            self._step, self._buffered_inputs = step, send_to_device(batches, self.accelerator.device)

    @property
    def _settings_of_batches(self: Any) -> list[bool]:
        """Those that decide which tensors a rollout has."""
        return [bool(self.args.beta), bool(self.args.use_vllm)]

    @property
    def _steps_per_rollout(self: Any) -> int:
        """In micro-batches, as `_step` counts."""
        return self.args.steps_per_generation * self.args.num_iterations

    # Each rank's own files

    def _save_for_rank(self: Any, checkpoint: str, kind: str, content: list[Any]) -> None:
        torch.save(content, self._file_of_rank(checkpoint, kind))
        self.accelerator.wait_for_everyone()

    def _load_for_rank(self, checkpoint: str, kind: str) -> list[Any] | None:
        """None on all ranks if any has no such file, or one with objects that aren't safe to load, such as images."""
        try:
            content = torch.load(self._file_of_rank(checkpoint, kind), "cpu", weights_only=True)
        except (FileNotFoundError, pickle.UnpicklingError):
            content = None
        return content if all(Ranks().gather([content is not None])) else None

    def _file_of_rank(self: Any, checkpoint: str, kind: str) -> Path:
        """With other ranks or batches the name differs, and the resumed run samples a new rollout."""
        args = self.args
        shape = f"{args.per_device_train_batch_size}x{args.steps_per_generation}x{args.num_iterations}"
        return Path(checkpoint) / f"{kind}-{shape}-rank-{args.process_index}-of-{args.world_size}.pt"
