"""The sampler and the trainer take turns on the GPU."""

import gc

import torch


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
