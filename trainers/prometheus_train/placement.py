"""Loading the policy and its reference onto the right devices, after a check that they fit."""

import copy
import inspect
import sys
from functools import partial
from typing import Any

import torch
import trl
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers import Trainer
from transformers.training_args import ParallelMode
from trl.trainer.utils import create_model_from_path

from prometheus_reward.engines import hub
from prometheus_reward.engines.local import check_not_offloaded, gpus, model_size, reading_weights
from prometheus_reward.runtime import Ranks, on_rank_zero
from prometheus_train import sharding
from prometheus_train.internals import overridden, use_one_gpu_for_batches
from prometheus_train.sharding import default_dtype, loading_dtype

_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused")
_COPIES_FOR_ADAMW = 3  # It keeps a gradient and two moments for each weight.
# With these options of `from_pretrained`, a model holds code or state that can't be sent to another rank.
_NEED_LOADING_ON_EACH_RANK = ("trust_remote_code", "use_kernels", "quantization_config")


class Placement(Trainer):
    """A mixin for TRL's trainers that checks the GPUs' free memory, and loads models with `load_for_training`."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        trl_class = next(each for each in type(self).__mro__ if each.__module__.startswith("trl."))
        given = inspect.signature(trl_class).bind(*positional, **named).arguments
        args = given["args"] = given.get("args") or _default_args(trl_class, given["model"])
        check_room_to_train(given)

        use_one_gpu_for_batches(args)
        for model in (given["model"], given.get("ref_model")):
            _move_output_layer(model, args.device)
        # TRL overrides `device_map` under a launcher, and has no other way to say how its reference is loaded.
        load = partial(load_for_training, args=args, dtype=default_dtype(args, given.get("peft_config")))
        with overridden(sys.modules[trl_class.__module__], create_model_from_path=load):
            super().__init__(**given)


def load_for_training(name: str, args: Any, **options: Any) -> Any:
    """Load a model as TRL does, but without a whole copy in host memory for each rank. Every rank must call it."""
    options["dtype"] = loading_dtype(args, options.get("dtype", "float32"))
    if sharding.fsdp_broadcasts_weights(args):
        return _load_on_rank_zero(name, args, options | {"device_map": None})
    if sharding.uses_fsdp(args) or sharding.zero_stage(args) == 3:
        return create_model_from_path(name, **options | {"device_map": None})
    if args.device.type != "cuda":
        return create_model_from_path(name, **options)

    if _is_placed_by_user(options, args):
        model = create_model_from_path(name, **options)
    else:
        model = create_model_from_path(name, **options | gpus.loading_options(_gpus_to_train_on(args)))
        check_not_offloaded(name, model)
    _move_output_layer(model, args.device)
    return model


def check_room_to_train(given: dict[str, Any]) -> None:
    """Raise if the GPUs can't hold the run, before it loads. `given` has a TRL trainer's arguments, by name.

    Every rank must call it, and all pass or fail together.
    """
    model, args = given["model"], given["args"]
    if args.device.type != "cuda" or _is_placed_by_user(args.model_init_kwargs or {}, args):
        return

    def check_own_gpus() -> None:
        work = f"Training {model if isinstance(model, str) else 'the policy'}"
        needed, chosen = _least_bytes_needed(given), _gpus_to_train_on(args)
        advice = (
            "Train a LoRA (`use_peft: true`), load frozen weights in fewer bits (`load_in_4bit: true`), or shard the "
            "policy over more GPUs with `accelerate launch` and FSDP."
        )
        if len(chosen) > 1 and chosen[0].taken:
            # The first GPU can't be left out, since the batches go there. It gets an even share of the layers.
            gpus.check_room(f"{work}, on its first GPU,", needed // len(chosen), chosen[:1], advice)
        gpus.check_room(work, needed, chosen, advice)

    Ranks().gather_from(check_own_gpus)


def _least_bytes_needed(given: dict[str, Any]) -> int:
    """Return a lower bound, so that no run that fits is refused. It is 0 for a policy that is loaded or sharded."""
    name, args, peft_config = given["model"], given["args"], given.get("peft_config")
    if not isinstance(name, str) or args.deepspeed_plugin or sharding.uses_fsdp(args) or args.parallelism_config:
        return 0
    defaults = {"quantization_config": given.get("quantization_config"), "dtype": default_dtype(args, peft_config)}
    weights = model_size(name, **defaults | (args.model_init_kwargs or {})).bytes
    if peft_config is not None or hub.base_of(name) is not None:
        return weights
    copies = 1
    has_own_optimizer = given.get("optimizers", (None, None))[0] or given.get("optimizer_cls_and_kwargs")
    if args.optim in _PLAIN_ADAMW and not has_own_optimizer:
        copies += _COPIES_FOR_ADAMW
    needs_reference = getattr(args, "beta", 0) and not getattr(args, "precompute_ref_log_probs", False)
    if needs_reference and given.get("ref_model") is None:
        copies += 1
    return copies * weights


def _is_placed_by_user(options: dict[str, Any], args: Any) -> bool:
    """Return whether options of `from_pretrained` say where the model goes. Under a launcher TRL ignores them."""
    return args.parallel_mode != ParallelMode.DISTRIBUTED and ("device_map" in options or "max_memory" in options)


def _gpus_to_train_on(args: Any) -> list[gpus.GPU]:
    """Return this rank's GPU and, without a launcher, all others that no other process has taken."""
    visible = gpus.visible_gpus()
    own = visible[args.device.index or 0]
    return [own] if args.parallel_mode == ParallelMode.DISTRIBUTED else gpus.with_untaken(own, visible)


def _load_on_rank_zero(name: str, args: Any, options: dict[str, Any]) -> Any:
    """Read the weights on rank 0 alone, and give the other ranks an empty model for FSDP to fill.

    Its weights take no memory until they are written. transformers would read all weights on those ranks too, and then
    replace them with as many zeros.
    """

    def load() -> Any:
        with reading_weights(name):
            return create_model_from_path(name, **options)

    reads_weights_early = getattr(args, "precompute_ref_log_probs", False)  # DPO uses them before they are sharded.
    if reads_weights_early or any(options.get(key) for key in _NEED_LOADING_ON_EACH_RANK):
        return load()

    model = None

    def load_and_make_skeleton() -> Any:
        nonlocal model
        model = load()
        return None if getattr(model, "is_quantized", False) else _with_empty_weights(model, "meta")

    skeleton = on_rank_zero(load_and_make_skeleton)
    if model is not None:
        return model
    if skeleton is None:
        return load()
    # The meta device won't do: accelerate before 1.16 tells an optimizer's weights apart by their addresses.
    return _with_empty_weights(skeleton, "cpu")


def _with_empty_weights(model: nn.Module, device: str) -> nn.Module:
    """Return a copy with uninitialized weights. It keeps the buffers' values, since FSDP doesn't send them all."""
    empty = {
        id(weight): nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, memo=empty)


def _move_output_layer(model: Any, device: torch.device) -> None:
    """If the model is spread over several GPUs, move its output layer to the GPU that the batches are on.

    TRL computes log-probabilities on that layer's GPU and leaves them there, but needs them beside the advantages.
    """
    if not hasattr(model, "hf_device_map"):
        return
    output_layer, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if output_layer.weight.device == device or output_layer.weight.is_meta:  # An offloaded layer moves by itself.
        return
    layers = [output_layer, embeddings] if embeddings.weight is output_layer.weight else [output_layer]
    for layer in layers:
        for module in layer.to(device).modules():
            add_hook_to_module(module, AlignDevicesHook(device))


def _default_args(trl_class: type, model: Any) -> Any:
    """Return the config that TRL makes for a trainer that is given none."""
    algorithm = trl_class.__name__.removesuffix("Trainer")
    name = model if isinstance(model, str) else model.config.name_or_path
    return getattr(trl, f"{algorithm}Config")(f"{name.split('/')[-1]}-{algorithm}")
