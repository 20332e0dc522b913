"""Checkpoints from which a run goes on as if it had never stopped, also when the judge fails during a step."""

import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from prometheus_reward.runtime import Ranks, on_rank_zero
from prometheus_train.internals import Progress
from prometheus_train.online.prefetch import PrefetchedRollout, micro_batches_in_a_rollout

if TYPE_CHECKING:
    from prometheus_train.online.trainer import OnlineTrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepEnd:
    """The part of a checkpoint that the next step changes before its update, as it was when the last step ended."""

    progress: Progress
    prefetched: PrefetchedRollout | None
    cpu_rng: Tensor
    cuda_rng: Tensor | None

    @staticmethod
    def of(trainer: "OnlineTrainer") -> "StepEnd":
        cuda_rng = torch.cuda.get_rng_state() if trainer.accelerator.device.type == "cuda" else None
        return StepEnd(trainer.progress, trainer.prefetcher.waiting, torch.get_rng_state(), cuda_rng)

    def restore(self, trainer: "OnlineTrainer") -> None:
        trainer.progress, trainer.prefetcher.waiting = self.progress, self.prefetched
        torch.set_rng_state(self.cpu_rng)
        if self.cuda_rng is not None:
            torch.cuda.set_rng_state(self.cuda_rng)


def save_last_step(trainer: "OnlineTrainer", step_end: StepEnd | None) -> None:
    """`JudgeReward` raises on all ranks at once and before the update, so all can save the last good weights."""
    checkpoint = Path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}"
    if not on_rank_zero((checkpoint / "trainer_state.json").exists):
        if step_end:
            step_end.restore(trainer)
        trainer.save_checkpoint()
        trainer.accelerator.wait_for_everyone()
    logger.warning("The run can resume from %s.", checkpoint)


def save_rollouts(trainer: "OnlineTrainer", checkpoint: str) -> None:
    """Save the rollouts that have been sampled but not fully trained on. The policy couldn't sample them again."""
    args = trainer.args
    done, micro_batches = trainer.progress
    unfinished = micro_batches if done % micro_batches_in_a_rollout(args) else []
    torch.save([done, unfinished, *_settings_of_batches(args)], _file_of_rank(args, checkpoint, "rollout"))
    if prefetched := trainer.prefetcher.state():
        torch.save(prefetched, _file_of_rank(args, checkpoint, "ahead"))


def load_rollouts(trainer: "OnlineTrainer", checkpoint: str) -> None:
    if stored := _load_on_all_ranks(_file_of_rank(trainer.args, checkpoint, "rollout")):
        done, micro_batches, *settings = stored
        if not settings or settings == _settings_of_batches(trainer.args):  # Release 0.1.0 stored no settings.
            trainer.progress = Progress(done, send_to_device(micro_batches, trainer.accelerator.device))
    if trainer.prefetcher.is_on and (stored := _load_on_all_ranks(_file_of_rank(trainer.args, checkpoint, "ahead"))):
        trainer.prefetcher.restore(stored)


def _settings_of_batches(args: Any) -> list[bool]:
    """Return the settings that decide which tensors a rollout has."""
    return [bool(args.beta), bool(args.use_vllm)]


def _load_on_all_ranks(path: Path) -> list[Any] | None:
    """Return None on all ranks if any lacks its file, or has one that isn't safe to load, as with images."""
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except (FileNotFoundError, pickle.UnpicklingError):
        content = None
    return content if all(Ranks().gather([content is not None])) else None


def _file_of_rank(args: Any, checkpoint: str, kind: str) -> Path:
    """With other ranks or batches the name differs, so that the resumed run samples a new rollout."""
    shape = f"{args.per_device_train_batch_size}x{args.steps_per_generation}x{args.num_iterations}"
    return Path(checkpoint) / f"{kind}-{shape}-rank-{args.process_index}-of-{args.world_size}.pt"
