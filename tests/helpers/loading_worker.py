"""What each rank runs in test_placement.py: loading_worker.py MODEL FOLDER. The model is stored in bfloat16."""

import os
import sys

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from torch.testing import assert_close
from transformers import PreTrainedModel

from toy import logged, ppo

model, folder = sys.argv[1:]
rank = PartialState(cpu=True).process_index
start, from_pretrained, reads = AcceleratorState.__init__, PreTrainedModel.from_pretrained.__func__, []


def start_with_fsdp(self, *args, **kwargs):
    """accelerate offers FSDP only on accelerators. The plugin reads the variables that `accelerate launch` sets."""
    start(self, *args, **kwargs)
    self.distributed_type = DistributedType.FSDP
    self.fsdp_plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="transformer_based_wrap")
    self.fsdp_plugin.set_mixed_precision("bf16")


def counted_from_pretrained(*args, **kwargs):
    reads.append(args)
    return from_pretrained(*args, **kwargs)


def train(efficient, lora):
    reads.clear()
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(efficient)
    trainer = ppo(model, folder, lora=lora, bf16=True, max_steps=2)
    trainer.train()
    return trainer


def whole_weights(module):
    return {name: weight.full_tensor() for name, weight in module.state_dict().items()}


os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
AcceleratorState.__init__ = start_with_fsdp
PreTrainedModel.from_pretrained = classmethod(counted_from_pretrained)

for lora in (False, True):
    usual = train(efficient=False, lora=lora)
    usual_reads = len(reads)
    efficient = train(efficient=True, lora=lora)
    assert usual_reads == (1 if lora else 2)
    assert len(reads) == (usual_reads if rank == 0 else 0)

    weights = whole_weights(efficient.model)
    assert_close(weights, whole_weights(usual.model), rtol=0, atol=0)
    assert efficient.value_head.weight.full_tensor().any()
    assert logged(efficient, "kl") == logged(usual, "kl")
    assert logged(efficient, "kl")[0] == 0
    for weight in [*efficient.model.parameters(), *([] if lora else efficient.ref_model.parameters())]:
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)

torch.distributed.barrier()
