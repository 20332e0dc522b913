"""A machine with GPUs, as far as CUDA's and nvidia-smi's answers go. Loading stops where weights would be read."""

import gc
import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import transformers
from transformers.integrations.accelerate import _get_device_map

import tiny

MIB = 1024 * 1024
H100, UNDER_VLLM = 81559, 6000  # In MiB: a whole GPU, and what vLLM leaves of it.
EIGHT_WITH_A_JUDGE = [UNDER_VLLM] * 2 + [H100] * 6


@dataclass
class Loading(BaseException):
    """Raised instead of reading a model's weights."""

    dtype: str
    gpus: list[int]
    """That the layers go to, by transformers' own plan."""


def save_without_weights(folder, kind):
    """The default configs of `mistral` and `mixtral` are those of Prometheus 2 7B and 8x7B."""
    architectures = [f"{kind.title()}ForCausalLM"]
    transformers.AutoConfig.for_model(kind, architectures=architectures, dtype="bfloat16").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "judge.json").write_text('{"layout": "published"}')
    return str(folder)


def simulate(monkeypatch, folder, free, visible=None, total=H100):
    """`free` has the MiB of each GPU. `visible` stands for CUDA_VISIBLE_DEVICES."""
    visible = list(visible or range(len(free)))
    table = "".join(f"GPU-{number}, {total}, {mib}\n" for number, mib in enumerate(free))
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '{table}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def properties(device=0):
        index = getattr(device, "index", device) or 0
        return SimpleNamespace(uuid=visible[index], total_memory=total * MIB, major=9, minor=0)

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(visible),
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_properties": properties,
        "get_device_capability": lambda device=0: (9, 0),
        "is_bf16_supported": lambda: True,
        "memory_reserved": lambda index: 0,
        "memory_allocated": lambda index: 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It is slow, and frees nothing on these GPUs.
    monkeypatch.setattr(transformers.TrainingArguments, "device", property(_first_gpu))
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(_plan))


def _first_gpu(args):
    args._setup_devices  # noqa: B018
    return torch.device("cuda", 0)


def _plan(model_class, name, dtype, device_map=None, max_memory=None, **_):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(name), dtype=dtype
        )
    places = _get_device_map(model, device_map, max_memory, None).values()
    raise Loading(str(dtype).removeprefix("torch."), sorted({getattr(place, "index", place) for place in places}))


def move_fake(module, device, dtype=None):
    """Stands in for `Module.to`, which can't swap fake weights."""
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(weight.detach().to(device, dtype), weight.requires_grad))
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, buffer.to(device))
    return module
