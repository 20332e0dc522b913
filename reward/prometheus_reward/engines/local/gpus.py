"""The GPUs' free memory, and stopping before a model loads onto GPUs that can't hold it."""

import gc
import logging
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from prometheus_reward.errors import InputError

logger = logging.getLogger(__name__)

_MEBIBYTE = 2**20


@dataclass(frozen=True)
class GPU:
    """One GPU's memory, in bytes."""

    index: int
    """Its number among the GPUs that this process sees, as in `cuda:0`."""
    total: int
    free: int
    used_by_others: int

    @property
    def taken(self) -> bool:
        return self.used_by_others > self.total / 2

    def __str__(self) -> str:
        status = f"cuda:{self.index} has {_gigabytes(self.free)} of {_gigabytes(self.total)} free"
        return f"{status} (another process has taken it)" if self.taken else status


@dataclass(frozen=True)
class _SmiRow:
    """One of the machine's GPUs as nvidia-smi shows it, whether or not this process sees it."""

    uuid: str
    total: int
    free: int


def visible_gpus() -> list[GPU]:
    gc.collect()  # A model that is no longer used may still hold its memory.
    rows = {row.uuid: row for row in _query_nvidia_smi()}
    gpus = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        reserved, allocated = torch.cuda.memory_reserved(index), torch.cuda.memory_allocated(index)
        row = rows.get(f"GPU-{properties.uuid}")
        unreserved = row.free if row else properties.total_memory - reserved
        used_by_others = properties.total_memory - unreserved - reserved
        gpus.append(GPU(index, properties.total_memory, unreserved + reserved - allocated, used_by_others))
    return gpus


def with_untaken(own: GPU, visible: Iterable[GPU]) -> list[GPU]:
    """Return `own`, followed by all other GPUs that no other process has taken."""
    return [own, *(gpu for gpu in visible if gpu != own and not gpu.taken)]


def free_memory(gpus: Iterable[GPU]) -> int:
    return sum(gpu.free for gpu in gpus)


def loading_options(gpus: Sequence[GPU]) -> dict[str, Any]:
    """Return options with which `from_pretrained` spreads the layers evenly over these GPUs and touches no other."""
    if len(gpus) == 1:
        return {"device_map": {"": torch.device("cuda", gpus[0].index)}}
    return {"device_map": "balanced", "max_memory": {gpu.index: gpu.free for gpu in gpus}}


def check_room(work: str, needed: int, gpus: Sequence[GPU], if_too_small: str) -> None:
    """Raise unless the GPUs have `needed` bytes free between them. `if_too_small` tells the user how to need less."""
    if needed <= free_memory(gpus):
        for gpu in gpus:
            if gpu.taken:
                logger.warning("%s may run out of memory: %s.", work, gpu)
        return
    problem = f"{work} needs at least {_gigabytes(needed)}, but {', '.join(map(str, gpus))}."
    fixes = []
    if any(gpu.taken for gpu in gpus):
        fixes.append(_advice_on_free_gpus())
    if not fixes or needed > sum(gpu.total for gpu in gpus):
        fixes.append(if_too_small)
    raise InputError(" ".join([problem, *fixes]))


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def _advice_on_free_gpus() -> str:
    rows = _query_nvidia_smi()
    numbers = [str(number) for number, gpu in enumerate(rows) if gpu.free >= gpu.total / 2]
    if not numbers:
        return "No GPU is free. Stop what runs there, or give a served judge fewer GPUs or less of each."
    setting = f"CUDA_VISIBLE_DEVICES={','.join(numbers)}"
    if len({gpu.total for gpu in rows}) > 1:  # CUDA would number GPUs of several kinds by their speed.
        setting = f"CUDA_DEVICE_ORDER=PCI_BUS_ID {setting}"
    return f"To use the free GPUs, set {setting}."


def _query_nvidia_smi() -> list[_SmiRow]:
    """Ask nvidia-smi, since asking CUDA takes memory on each GPU. If it can't tell, all GPUs count as empty."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
        cells = (line.split(",") for line in table.splitlines())
        return [_SmiRow(uuid, int(total) * _MEBIBYTE, int(free) * _MEBIBYTE) for uuid, total, free in cells]
    except (OSError, subprocess.SubprocessError, ValueError):  # This happens with AMD's GPUs and unified memory.
        return []
