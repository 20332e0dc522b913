"""Which devices the policy and its reference load onto."""

import copy
import inspect
import sys
from functools import partial
from typing import Any

import torch
import trl
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from trl.trainer.utils import create_model_from_path

from prometheus_reward.engines.local import cards, check_not_offloaded, reading_weights
from prometheus_train.overridden import overridden
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.safeguards import sharding
from prometheus_train.safeguards.precision import default_dtype, loading_dtype
from prometheus_train.safeguards.room import cards_to_train_on, check_room_to_train, is_placed_by_user

# With these options of `from_pretrained`, a model holds code or state that can't be sent to another rank.
_NEED_LOADING_ON_EACH_RANK = ("trust_remote_code", "use_kernels", "quantization_config")


class Placement:
    """A mixin for TRL's trainers. It checks that the cards have room, and loads models with `load_for_training`."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        trl_class = next(each for each in type(self).__mro__ if each.__module__.startswith("trl."))
        given = inspect.signature(trl_class).bind(*positional, **named).arguments
        args = given["args"] = given.get("args") or _default_args(trl_class, given["model"])
        check_room_to_train(given)

        # With several cards in sight and a model on one, the Trainer would use DataParallel, which TRL refuses.
        args._n_gpu = min(args.n_gpu, 1)
        for model in (given["model"], given.get("ref_model")):
            _move_output_layer(model, args.device)
        # TRL overrides `device_map` under a launcher, and has no other way to say how its reference is loaded.
        load = partial(load_for_training, args=args, dtype=default_dtype(args, given.get("peft_config")))
        with overridden(sys.modules[trl_class.__module__], create_model_from_path=load):
            super().__init__(**given)


def load_for_training(name: str, args: Any, **options: Any) -> Any:
    """TRL's `create_model_from_path`, without a whole copy in host memory for each rank. Every rank must call it."""
    options["dtype"] = loading_dtype(args, options.get("dtype", "float32"))
    if sharding.fsdp_broadcasts_weights(args):
        return _load_on_rank_zero(name, args, options | {"device_map": None})
    if sharding.uses_fsdp(args) or sharding.zero_stage(args) == 3:
        return create_model_from_path(name, **options | {"device_map": None})
    if args.device.type != "cuda":
        return create_model_from_path(name, **options)

    if is_placed_by_user(options, args):
        model = create_model_from_path(name, **options)
    else:
        model = create_model_from_path(name, **options | cards.loading_options(cards_to_train_on(args)))
        check_not_offloaded(name, model)
    _move_output_layer(model, args.device)
    return model


def _load_on_rank_zero(name: str, args: Any, options: dict[str, Any]) -> Any:
    """The other ranks get a model whose weights are never written, and so take no memory, until FSDP fills its shards.

    transformers would read all weights on those ranks too, and then replace them with as many zeros.
    """

    def load() -> Any:
        with reading_weights(name):
            return create_model_from_path(name, **options)

    reads_weights_early = getattr(args, "precompute_ref_log_probs", False)  # DPO uses them before they are sharded.
    if reads_weights_early or any(options.get(key) for key in _NEED_LOADING_ON_EACH_RANK):
        return load()

    model = None

    def load_and_describe() -> Any:
        nonlocal model
        model = load()
        return None if getattr(model, "is_quantized", False) else _with_empty_weights(model, "meta")

    skeleton = on_rank_zero(load_and_describe)
    if model is not None:
        return model
    if skeleton is None:
        return load()
    # Not left on the meta device: accelerate before 1.16 tells an optimizer's weights apart by their addresses.
    return _with_empty_weights(skeleton, "cpu")


def _with_empty_weights(model: nn.Module, device: str) -> nn.Module:
    """A copy. Its buffers are whole, since FSDP doesn't send them all."""
    empty = {
        id(weight): nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, memo=empty)


def _move_output_layer(model: Any, device: torch.device) -> None:
    """In a model that is spread over cards, to the card that the batches are on.

    TRL computes log-probabilities on that layer's card and leaves them there, where they don't meet the advantages.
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
    """As TRL makes them."""
    algorithm = trl_class.__name__.removesuffix("Trainer")
    name = model if isinstance(model, str) else model.config.name_or_path
    return getattr(trl, f"{algorithm}Config")(f"{name.split('/')[-1]}-{algorithm}")
