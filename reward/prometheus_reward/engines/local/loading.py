"""Loading a model onto its devices."""

import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from prometheus_reward.engines import Source, hub
from prometheus_reward.errors import InputError

_DTYPES = ("float32", "bfloat16", "float16")


def load_model(source: Source) -> Any:
    assert source.model is not None
    if source.dtype not in (None, *_DTYPES):
        raise InputError(f"`dtype` must be one of {', '.join(_DTYPES)}, not {source.dtype!r}.")
    own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.empty(0, device=source.device or (own_gpu if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Can't use the device {source.device!r}: {error}") from error
    dtype = source.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    # For an adapter, transformers applies the revision to its base, but doesn't look it up by itself.
    revision = hub.base_revision(source.model)
    pinned = {"revision": revision, "adapter_kwargs": {"revision": "main"}} if revision else {}
    with hub.loading(source.model):
        model = AutoModelForCausalLM.from_pretrained(source.model, dtype=dtype, device_map={"": device}, **pinned)
    return model.eval()
