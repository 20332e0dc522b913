"""Sending small arrays to the model's device."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def to_device(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """A plain copy to a GPU would wait for all the work queued there. One from pinned memory just joins the queue."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
