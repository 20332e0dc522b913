"""The GPUs' free memory, and stopping before a model loads onto cards that can't hold it."""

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
class Card:
    """Sizes are in bytes."""

    index: int
    """As in `cuda:0`: among the cards that this process sees."""
    total: int
    free: int
    used_by_others: int

    @property
    def taken(self) -> bool:
        return self.used_by_others > self.total / 2

    def __str__(self) -> str:
        room = f"cuda:{self.index} has {gigabytes(self.free)} of {gigabytes(self.total)} free"
        return f"{room} (another process has taken it)" if self.taken else room


@dataclass(frozen=True)
class _Reading:
    """One of the machine's cards as nvidia-smi shows it, whether or not this process sees it."""

    uuid: str
    total: int
    free: int


def visible_cards() -> list[Card]:
    gc.collect()  # A model that is no longer used may still hold its memory.
    readings = {reading.uuid: reading for reading in _read_machine()}
    cards = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        reserved, allocated = torch.cuda.memory_reserved(index), torch.cuda.memory_allocated(index)
        reading = readings.get(f"GPU-{properties.uuid}")
        unreserved = reading.free if reading else properties.total_memory - reserved
        used_by_others = properties.total_memory - unreserved - reserved
        cards.append(Card(index, properties.total_memory, unreserved + reserved - allocated, used_by_others))
    return cards


def with_untaken(own: Card, visible: Iterable[Card]) -> list[Card]:
    """`own`, and then all other cards that no other process has taken."""
    return [own, *(card for card in visible if card != own and not card.taken)]


def room_on(cards: Iterable[Card]) -> int:
    return sum(card.free for card in cards)


def loading_options(cards: Sequence[Card]) -> dict[str, Any]:
    """For `from_pretrained`, which then spreads the layers evenly over these cards and touches no other."""
    if len(cards) == 1:
        return {"device_map": {"": torch.device("cuda", cards[0].index)}}
    return {"device_map": "balanced", "max_memory": {card.index: card.free for card in cards}}


def check_room(work: str, needed: int, cards: Sequence[Card], if_too_small: str) -> None:
    """Stop unless `cards` have `needed` bytes free between them. `if_too_small` says how to need less."""
    if needed <= room_on(cards):
        for card in cards:
            if card.taken:
                logger.warning("%s may run out of memory: %s.", work, card)
        return
    problem = f"{work} needs at least {gigabytes(needed)}, but {', '.join(map(str, cards))}."
    mends = []
    if any(card.taken for card in cards):
        mends.append(_way_to_free_cards())
    if not mends or needed > sum(card.total for card in cards):
        mends.append(if_too_small)
    raise InputError(" ".join([problem, *mends]))


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def _way_to_free_cards() -> str:
    readings = _read_machine()
    numbers = [str(number) for number, card in enumerate(readings) if card.free >= card.total / 2]
    if not numbers:
        return "No card is free. Stop what runs there, or give a served judge fewer cards or less of each."
    setting = f"CUDA_VISIBLE_DEVICES={','.join(numbers)}"
    if len({card.total for card in readings}) > 1:  # CUDA would number cards of several kinds by their speed.
        setting = f"CUDA_DEVICE_ORDER=PCI_BUS_ID {setting}"
    return f"To use the free cards, set {setting}."


def _read_machine() -> list[_Reading]:
    """Through nvidia-smi, since asking CUDA takes memory on each card. If it can't tell, all cards count as empty."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
        rows = (line.split(",") for line in table.splitlines())
        return [_Reading(uuid, int(total) * _MEBIBYTE, int(free) * _MEBIBYTE) for uuid, total, free in rows]
    except (OSError, subprocess.SubprocessError, ValueError):  # As with AMD's cards and unified memory.
        return []
