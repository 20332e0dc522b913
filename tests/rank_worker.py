"""What each rank runs in test_ranks.py: rank_worker.py SCENARIO MODEL FOLDER URL..."""

import sys
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

from prometheus_reward import Judge, JudgeReward, JudgeUnavailable
from prometheus_reward.runtime.ranks import Ranks
from toy import ppo

scenario, model, folder, *urls = sys.argv[1:]
folder, rank = Path(folder), PartialState(cpu=True).process_index


def weights(trainer):
    return {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in trainer.model.named_parameters()}


def train_and_resume(name, **settings):
    settings |= {"max_steps": 5, "steps_per_generation": 2}
    whole = ppo(model, folder / name, save_strategy="steps", save_steps=1, **settings)
    whole.train()
    first, second = Ranks().gather([{name: p.detach() for name, p in weights(whole).items()}])
    assert_close(first, second, rtol=0, atol=0)
    assert all(tensor.abs().sum() > 0 for name, tensor in first.items() if "value_head" in name)
    for step in (3, 4):
        resumed = ppo(model, folder / "again", **settings)
        resumed.train(str(folder / name / f"checkpoint-{step}"))
        assert_close(weights(resumed), first, rtol=0, atol=0)
    whole.save_model()
    Ranks().wait()
    return whole


def use_fsdp():
    """accelerate offers FSDP only on accelerators, although torch runs it on CPUs too."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    start = AcceleratorState.__init__

    def start_with_fsdp(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self.distributed_type = DistributedType.FSDP
        self.fsdp_plugin = plugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    AcceleratorState.__init__ = start_with_fsdp


if scenario == "ddp":
    for lora in (False, True):
        train_and_resume(f"lora-{lora}", lora=lora)

    reward = JudgeReward(Judge(url=urls[0], feedbacks=0), method="pairwise")
    prompts, completions = list("QQRRSS"), [f"quality {q}" for q in (1, 2, 3, 5, 4, 2)]
    own = slice(3 * rank, 3 * rank + 3)
    assert reward(prompts[own], completions[own], trainer_state=None) == reward(prompts, completions)[own]

    class OutageOnRankOne(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if rank == 1:
                reward.judge = Judge(url=urls[1], deadline=0.5)

    trainer = ppo(model, folder / "outage", reward, num_generations=2, max_steps=6)
    trainer.add_callback(OutageOnRankOne())
    with pytest.raises(JudgeUnavailable):
        trainer.train()
    assert (folder / "outage/checkpoint-2/trainer_state.json").exists()

if scenario == "fsdp":
    use_fsdp()
    for lora in (True, False):
        trainer = train_and_resume(f"lora-{lora}", lora=lora)
        assert isinstance(trainer.value_head.weight, DTensor)
    policy, report = AutoModelForCausalLM.from_pretrained(folder / "lora-False", output_loading_info=True)
    assert not report["unexpected_keys"]
    trained = {name: tensor for name, tensor in weights(trainer).items() if "value_head" not in name}
    assert_close(dict(policy.named_parameters()), trained)

torch.distributed.barrier()
(folder / f"passed-{rank}").touch()
