"""Freeing GPU memory and DeepSpeed's state, so that the sampler and each round's trainer can take turns."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig

from prometheus_train.internals import forget_accelerator_settings


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def load_models_whole() -> None:
    """Stop transformers from sharding each model that it loads under ZeRO-3. Only a trainer can run such a model."""
    unset_hf_deepspeed_config()


@contextmanager
def trainers_turn(args: DPOConfig) -> Iterator[DPOConfig]:
    """Yield a copy of `args` for one trainer, since accelerate and DeepSpeed expect a process to have only one."""
    free_memory()
    own = copy.copy(args)
    if not args.deepspeed_plugin:
        yield own
        return

    # A trainer writes its own numbers, such as the count of steps, over the config's "auto".
    own.deepspeed_plugin = copy.deepcopy(args.deepspeed_plugin)
    if args.deepspeed:
        own.hf_deepspeed_config = own.deepspeed_plugin.hf_ds_config
    own.deepspeed_plugin.set_deepspeed_weakref()
    try:
        yield own
    finally:
        forget_accelerator_settings()
        load_models_whole()


def release_deepspeed(trainer: Any) -> None:
    """Destroy a trainer's DeepSpeed engines, whose hooks would keep the model and its optimizer in memory."""
    if not trainer.is_deepspeed_enabled:
        return
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    for engine in (trainer.deepspeed, trainer.ref_model):
        if engine is not None:
            engine.destroy()
    FWD_MODULE_STACK.clear()  # Activation checkpointing stops forward passes early, which leaves layers on it.
