"""Stopping a run whose cards can't hold it, before its weights load.

Only what is certain counts: weights, gradients and AdamW's state, and no activations. So no run that fits is refused.
"""

from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from transformers.training_args import ParallelMode

from prometheus_reward.engines import hub
from prometheus_reward.engines.local import cards, model_size
from prometheus_reward.runtime import Ranks
from prometheus_train.safeguards.precision import default_dtype, loading_dtype
from prometheus_train.safeguards.sharding import deepspeed_dtype, fsdp_keeps_float32, sharding_of

_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused")
_COPIES_FOR_ADAMW = 3  # A gradient and two moments for each trained weight.


@dataclass(frozen=True)
class _Weights:
    """In bytes."""

    all: int
    trained: int
    loaded: int = 0
    """Already on this rank's cards."""


def check_room_to_train(given: dict[str, Any]) -> None:
    """`given` are a TRL trainer's arguments, by name. Every rank must call it, and all pass or fail together."""
    args = given["args"]
    if args.device.type == "cuda" and not is_placed_by_user(args.model_init_kwargs or {}, args):
        Ranks().gather_from(lambda: _check_own_cards(given))


def _check_own_cards(given: dict[str, Any]) -> None:
    model, args = given["model"], given["args"]
    if isinstance(model, str):
        work, chosen = f"Training {model}", cards_to_train_on(args)
        weights = _named_weights(given)
    else:
        work, chosen = "Training the policy", _cards_of(model, args)
        weights = _loaded_weights(model, args, chosen)

    needed, mend = _bytes_needed(weights, given), _ways_to_need_less(_has_adapter(given))
    if isinstance(model, str) and len(chosen) > 1 and chosen[0].taken:
        # The first card can't be left out, since the batches go there. It gets an even share of the layers.
        cards.check_room(f"{work}, on its first card,", needed // len(chosen), chosen[:1], mend)
    cards.check_room(work, needed, chosen, mend)


def _bytes_needed(weights: _Weights, given: dict[str, Any]) -> int:
    sharding = sharding_of(given["args"])
    copies = 2 if _loads_reference_beside_policy(given) else 1
    needed = copies * weights.all * sharding.weights - weights.loaded
    if given.get("peft_config") is None and _uses_plain_adamw(given):  # A new adapter counts as nothing.
        needed += _COPIES_FOR_ADAMW * weights.trained * sharding.optimizer
    return int(needed)


def is_placed_by_user(options: dict[str, Any], args: Any) -> bool:
    """By these options of `from_pretrained`. Under a launcher TRL ignores them."""
    return not _has_one_card(args) and ("device_map" in options or "max_memory" in options)


def cards_to_train_on(args: Any) -> list[cards.Card]:
    """This rank's card, and without a launcher all others that aren't taken."""
    visible = cards.visible_cards()
    own = visible[args.device.index or 0]
    if _has_one_card(args):
        return [own]
    return cards.with_untaken(own, visible)


def _has_one_card(args: Any) -> bool:
    """As a launcher's rank has, even if it is the only one."""
    return args.parallel_mode == ParallelMode.DISTRIBUTED


def _cards_of(model: Any, args: Any) -> list[cards.Card]:
    """A model that is spread over cards stays on them. Any other is moved to this rank's."""
    indexes = {args.device.index or 0}
    if hasattr(model, "hf_device_map"):
        indexes |= {weight.device.index for weight in model.parameters() if weight.is_cuda}
    return [card for card in cards.visible_cards() if card.index in indexes]


def _named_weights(given: dict[str, Any]) -> _Weights:
    args = given["args"]
    options = {"quantization_config": given.get("quantization_config")} | (args.model_init_kwargs or {})
    options["dtype"] = loading_dtype(args, options.get("dtype", default_dtype(args, given.get("peft_config"))))
    size = model_size(given["model"], **options)
    if _has_adapter(given):
        return _Weights(size.bytes, trained=0)
    return _Weights(size.bytes, trained=4 * size.parameters if fsdp_keeps_float32(args) else size.bytes)


def _loaded_weights(model: Any, args: Any, chosen: list[cards.Card]) -> _Weights:
    widest = 2 if deepspeed_dtype(args) else 4
    indexes = {card.index for card in chosen}
    everything = trained = loaded = 0
    for weight in model.parameters():
        if weight.is_meta:  # Offloaded.
            continue
        size = weight.numel() * min(weight.element_size(), widest)
        everything += size
        if weight.requires_grad:
            trained += size
        if weight.is_cuda and weight.device.index in indexes:
            loaded += weight.numel() * weight.element_size()
    return _Weights(everything, trained, loaded)


def _has_adapter(given: dict[str, Any]) -> bool:
    model = given["model"]
    if given.get("peft_config") is not None or isinstance(model, PeftModel):
        return True
    return isinstance(model, str) and hub.base_of(model) is not None


def _uses_plain_adamw(given: dict[str, Any]) -> bool:
    has_own_optimizer = given.get("optimizers", (None, None))[0] or given.get("optimizer_cls_and_kwargs")
    return given["args"].optim in _PLAIN_ADAMW and not has_own_optimizer


def _loads_reference_beside_policy(given: dict[str, Any]) -> bool:
    args = given["args"]
    if not getattr(args, "beta", 0) or getattr(args, "precompute_ref_log_probs", False):
        return False
    if _has_adapter(given) or given.get("ref_model") is not None:
        return False
    # Without a launcher, the reference of a policy that is loaded already may go to cards that the policy isn't on.
    return isinstance(given["model"], str) or _has_one_card(args)


def _ways_to_need_less(has_adapter: bool) -> str:
    sharding = "shard it over more cards with `accelerate launch` and FSDP"
    if has_adapter:
        return f"Load its frozen weights in fewer bits (`dtype: bfloat16` or `load_in_4bit: true`), or {sharding}."
    return f"Train a LoRA (`use_peft: true`, or a `peft_config`), or {sharding}."
