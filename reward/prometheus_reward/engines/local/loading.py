"""Choosing devices for a model, estimating its size, and loading it onto them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from prometheus_reward.engines import Source, hub
from prometheus_reward.engines.local import gpus
from prometheus_reward.errors import InputError

_DTYPES = ("float32", "bfloat16", "float16")
_ALL_FREE_GPUS = "auto"
# A model that would take more of a GPU's free memory is spread over several, to leave some for its keys and values.
_MAX_SHARE_FOR_WEIGHTS = 0.9
_FEWEST_QUANTIZED_BITS = 2
_NOT_FOR_THE_CONFIG = ("attn_implementation", "dtype", "quantization_config", "trust_remote_code")


def load_model(source: Source) -> Any:
    assert source.model is not None
    # For an adapter, transformers applies the revision to its base, but doesn't look it up by itself.
    revision = hub.base_revision(source.model)
    pinned = {"revision": revision, "adapter_kwargs": {"revision": "main"}} if revision else {}
    return load_weights(source.model, source.device, source.dtype, **pinned)


def load_weights(name: str, device: str | None, dtype: str | None, **options: Any) -> Any:
    """Load a model with `device` and `dtype` as in `Judge`. Raise before reading weights that the GPUs can't hold."""
    if dtype not in (None, *_DTYPES):
        raise InputError(f"`dtype` must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    devices = _devices(device)
    options["dtype"] = dtype or ("float32" if devices[0].type == "cpu" else "bfloat16")
    if devices[0].type == "cuda":
        options |= _gpu_options(name, device, devices, options)
    else:
        options["device_map"] = {"": devices[0]}
    with reading_weights(name):
        model = AutoModelForCausalLM.from_pretrained(name, **options)
    check_not_offloaded(name, model)
    return model.eval()


@contextmanager
def reading_weights(name: str) -> Iterator[None]:
    """Make this rank read real weights. With FSDP's setting on, transformers gives zeros to all ranks but the first."""
    with hub.loading(name), patch_environment(fsdp_cpu_ram_efficient_loading="false"):
        yield


def check_not_offloaded(name: str, model: Any) -> None:
    """Raise if layers were offloaded. A layer can't be split, so this can happen even if the model's bytes fit."""
    if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
        raise InputError(f"Some layers of {name} don't fit on its GPUs, and would run from the disk. Add GPUs.")


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    bytes: int


def model_size(name: str, **options: Any) -> ModelSize:
    """Return a lower bound on what `from_pretrained(name, **options)` loads, or 0 for an unknown architecture."""
    for_config = {key: value for key, value in options.items() if key not in _NOT_FOR_THE_CONFIG}
    try:
        config = AutoConfig.from_pretrained(hub.base_of(name) or name, trust_remote_code=False, **for_config)
        text_config = config.get_text_config()
        with torch.device("meta"):  # Under ZeRO-3, `from_config` would make real weights.
            skeleton = MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)](text_config)
    except (OSError, ValueError, KeyError, ImportError):  # Loading it either works or says what is wrong.
        return ModelSize(0, 0)
    parameters = skeleton.num_parameters()
    if options.get("quantization_config") or getattr(config, "quantization_config", None):
        return ModelSize(parameters, parameters * _FEWEST_QUANTIZED_BITS // 8)
    is_float32 = options.get("dtype") in ("float32", torch.float32)
    return ModelSize(parameters, parameters * (4 if is_float32 else 2))


def _devices(device: str | None) -> list[torch.device]:
    """Return the devices that `device` names, or else this rank's device."""
    if not device or device == _ALL_FREE_GPUS:
        if not torch.cuda.is_available():
            return [torch.device("cpu")]
        return [torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())]
    devices = list(dict.fromkeys(_usable_device(name.strip()) for name in device.split(",")))
    if len(devices) > 1 and any(each.type != "cuda" for each in devices):
        raise InputError(f"A model can be spread only over GPUs, as in cuda:0,cuda:1, and not over {device!r}.")
    return devices


def _usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type != "cuda":  # A tensor on a GPU would take memory there, before we know that it has any.
            probe = torch.zeros(1, device=device)
            probe.item()  # The meta device holds no values.
            return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Can't use the device {name!r} on this machine. Name one such as cpu or cuda:0.") from error
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(f"Can't use the device {name!r}: this process sees {count} GPUs, numbered from cuda:0.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _gpu_options(name: str, device: str | None, devices: list[torch.device], options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `from_pretrained` that put the model on its GPUs, or raise if it doesn't fit."""
    needed = model_size(name, **options).bytes
    chosen = _choose_gpus(needed, device, devices)
    fix = "Give it more GPUs, as with the device `cuda:0,cuda:1`, or serve it on other ones."
    if options["dtype"] == "float32":
        fix += " In bfloat16 it takes half as much."
    gpus.check_room(f"Running {name}", needed, chosen, fix)
    return gpus.loading_options(chosen)


def _choose_gpus(needed: int, device: str | None, devices: list[torch.device]) -> list[gpus.GPU]:
    visible = gpus.visible_gpus()
    if device == _ALL_FREE_GPUS:
        untaken = [gpu for gpu in visible if not gpu.taken]
        return untaken if needed < gpus.free_memory(untaken) else visible
    own = visible[devices[0].index]
    has_other_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1  # The other GPUs are theirs.
    if not device and not has_other_ranks and not own.taken and needed > own.free * _MAX_SHARE_FOR_WEIGHTS:
        return gpus.with_untaken(own, visible)
    return [visible[each.index] for each in devices]
