"""What each rank runs in test_ranks.py: rank_worker.py SCENARIO MODEL FOLDER URL..."""

import sys
from pathlib import Path

import pytest
import torch
import trl
from accelerate import PartialState
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

import prometheus_train
from cpu_fsdp import use_fsdp
from prometheus_reward import Judge, JudgeReward, JudgeUnavailable
from prometheus_reward.runtime.ranks import Ranks
from toy import PROMPTS, QUIET, even_share, ppo
from watched_ranks import check_a_watched_run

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

    def staged(prompts, **_):
        JudgeReward(Judge(url=urls[0], feedbacks=0))(prompts, ["" if rank == 0 else "Fine"] * 4)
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
    losses = Ranks().gather([trainer.compute_loss(trainer.model, rollout).detach()])
    value_loss = 0.5 * ((returns - scores.mean()) ** 2).mean()
    assert_close(sum(losses) / 2, trainer.args.vf_coef * value_loss)


def check_that_groups_span_the_ranks():
    """One group of four, whose empty answer is on rank 0. In the second, a row on rank 1 can't be judged."""
    pairwise = JudgeReward(Judge(url=urls[0], feedbacks=0), method="pairwise")
    absolute = JudgeReward(Judge(url=urls[0], feedbacks=0))
    texts = [["", "quality 2"], ["quality 3", "quality 4"]][rank]

    def without_columns(prompts, **_):
        return pairwise(prompts, texts)

    def with_a_bad_rubric(prompts, completions, **columns):
        return absolute(prompts, texts, rubric=[None, "helpfullness" if rank == 1 else None], **columns)

    def brevity(**_):
        return [1.0 if text else 5.0 for text in texts]

    def advantages(name, reward, **settings):
        settings = QUIET | {"per_device_train_batch_size": 2, "num_generations": 4} | settings
        args = getattr(trl, f"{name}Config")(str(folder / "groups"), **settings)
        trainer_class = getattr(prometheus_train, f"{name}Trainer")
        trainer = trainer_class(model, reward_funcs=[reward, brevity], args=args, train_dataset=PROMPTS)
        trainer.model.train()
        rollout = trainer._generate_and_score_completions([{"prompt": "Hello"} for _ in texts])
        return Ranks().gather(rollout["advantages"].tolist())

    rewards = torch.tensor(pairwise(["Hello"] * 4, ["", "quality 2", "quality 3", "quality 4"]))
    rewards[0] = rewards[1] - 0.01
    centred = (rewards - rewards.mean()).tolist()
    assert advantages("GRPO", without_columns, scale_rewards="none") == pytest.approx(centred, abs=1e-4)
    failed, worse, better, unjudged = advantages("RLOO", with_a_bad_rubric, beta=0.0)
    assert (worse - failed, better - worse, unjudged) == pytest.approx((0.01, 0.25 * 3 / 2, 0), abs=1e-4)


if scenario == "ddp":
    check_that_a_rollout_spans_the_ranks()
    check_that_groups_span_the_ranks()
    for lora in (False, True):
        train_and_resume(f"lora-{lora}", lora=lora)

    reward = JudgeReward(Judge(url=urls[0], feedbacks=0), method="pairwise")
    train_and_resume("ahead", reward=[reward, even_share], num_generations=2, rollouts_ahead=1, num_iterations=1)
    prompts, completions = list("QQRRSS"), [f"quality {q}" for q in (1, 2, 3, 5, 4, 2)]
    own = slice(3 * rank, 3 * rank + 3)
    win_rates = torch.tensor([-1.0, 1, -2, 2, 2, -2]).sigmoid().tolist()
    assert reward(prompts[own], completions[own], trainer_state=None) == pytest.approx(win_rates[own])

    class OutageOnRankOne(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if rank == 1:
                reward.judge = Judge(url=urls[1], deadline=0.5)

    # One rollout ahead, the second had been judged before the outage.
    for ahead, last_step in ((0, 2), (1, 4)):
        reward.judge = Judge(url=urls[0], feedbacks=0)
        trainer = ppo(model, folder / f"outage-{ahead}", reward, num_generations=2, max_steps=6, rollouts_ahead=ahead)
        trainer.add_callback(OutageOnRankOne())
        with pytest.raises(JudgeUnavailable):
            trainer.train()
        assert (folder / f"outage-{ahead}/checkpoint-{last_step}/trainer_state.json").exists()

if scenario == "fsdp":
    use_fsdp()
    train_and_resume("ahead", rollouts_ahead=1, num_iterations=1)
    for lora in (True, False):
        trainer = train_and_resume(f"lora-{lora}", lora=lora)
        assert isinstance(trainer.value_head.weight, DTensor)
    policy, report = AutoModelForCausalLM.from_pretrained(folder / "lora-False", output_loading_info=True)
    assert not report["unexpected_keys"]
    trained = {name: tensor for name, tensor in weights(trainer).items() if "value_head" not in name}
    assert_close(dict(policy.named_parameters()), trained)
    check_a_watched_run(model, folder, urls[0])

torch.distributed.barrier()
