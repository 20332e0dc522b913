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


def check_that_a_rollout_spans_the_ranks():
    """All of rank 0's completions fail, so only rank 1 knows the worst honest return."""
    scores = torch.tensor([[0.9, 0.9, 0.9, 0.1], [0.2, 0.4, 0.6, 0.8]])
    returns = torch.tensor([[0.19, 0.19, 0.19, 0.1], [0.2, 0.4, 0.6, 0.8]])

    def staged(log_extra, **_):
        log_extra("judge/failure", ["empty" if rank == 0 else ""] * 4)
        return scores[rank].tolist()

    trainer = ppo(model, folder / "rollout", staged, max_completion_length=1)
    trainer.model.train()
    rollout = trainer._generate_and_score_completions([{"prompt": "Hello"} for _ in range(4)])
    assert rollout["num_items_in_batch"] == 8
    assert_close(rollout["old_values"][:, 0], scores.mean().expand(4))
    assert_close(rollout["returns"][:, 0], returns[rank])
    assert_close(rollout["advantages"][:, 0], (returns[rank] - returns.mean()) / returns.std(correction=0))

    # DDP averages the ranks' gradients, so the mean of their losses must be the loss of the whole rollout.
    trainer.current_gradient_accumulation_steps = 1
    losses = Ranks().gather([trainer._compute_loss(trainer.model, rollout).detach()])
    value_loss = 0.5 * ((returns - scores.mean()) ** 2).mean()
    assert_close(sum(losses) / 2, trainer.args.vf_coef * value_loss)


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
    check_that_a_rollout_spans_the_ranks()
    for lora in (False, True):
        train_and_resume(f"lora-{lora}", lora=lora)

    reward = JudgeReward(Judge(url=urls[0], feedbacks=0), method="pairwise")
    prompts, completions = list("QQRRSS"), [f"quality {q}" for q in (1, 2, 3, 5, 4, 2)]
    own = slice(3 * rank, 3 * rank + 3)
    win_rates = torch.tensor([-1.0, 1, -2, 2, 2, -2]).sigmoid().tolist()
    assert reward(prompts[own], completions[own], trainer_state=None) == pytest.approx(win_rates[own])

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
