"""`PPOTrainer` on tiny models, and `JudgeReward` in TRL's own trainers."""

import statistics

import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

import known
import tiny
from prometheus_reward import AsyncJudgeReward, InputError, Judge, JudgeReward, JudgeUnavailable
from prometheus_train import GRPOTrainer, RLOOTrainer
from toy import PROMPTS, QUIET, even_share, logged, ppo


def test_the_critic_learns_a_learnable_value(tiny_model, tmp_path):
    def by_prompt(prompts, **_):
        return [float("now" in prompt) for prompt in prompts]

    trainer = ppo(tiny_model, tmp_path, by_prompt, max_steps=160, per_device_train_batch_size=16)
    trainer.train()
    assert statistics.fmean(logged(trainer, "ppo/explained_variance")[-5:]) > 0.5


def test_default_settings_learn_from_256_token_completions(tmp_path):
    """The task is to use ten rare tokens. Only the size of the run and the learning rate are set."""

    def rare_tokens(completion_ids, **_):
        assert {len(ids) for ids in completion_ids} == {256}
        return [min(1, sum(token < 10 for token in ids) / 16) for ids in completion_ids]

    model, never = tiny.save(tmp_path / "model", hidden_size=32, num_hidden_layers=1), 10**6
    size = {"max_steps": 120, "per_device_train_batch_size": 16, "max_completion_length": 256}
    trainer = ppo(model, tmp_path, rare_tokens, learning_rate=3e-3, generation_kwargs={"eos_token_id": never}, **size)
    trainer.eos_token_ids = [never]
    trainer.train()
    rewards = logged(trainer, "reward")
    assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.3


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_resumed_from_any_checkpoint_matches(tiny_model, tmp_path, lora):
    settings = {"max_steps": 7, "steps_per_generation": 4, "gradient_accumulation_steps": 2, "lora": lora}
    settings |= {"dataset": PROMPTS.take(16), "gradient_checkpointing": lora}
    whole = ppo(tiny_model, tmp_path, save_strategy="steps", save_steps=1, **settings)
    whole.train()
    assert whole.value_head.weight.abs().sum() > 0
    for step in range(1, 7):
        resumed = ppo(tiny_model, tmp_path / "again", **settings)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lora", [False, True])
def test_the_saved_policy_and_the_weights_for_vllm_have_no_head(tiny_model, tmp_path, monkeypatch, lora):
    from trl.generation.vllm_generation import VLLMGeneration

    trainer = ppo(tiny_model, tmp_path, lora=lora, max_steps=2)
    trainer.train()
    trainer.save_model()
    assert not any("value" in name for file in tmp_path.glob("*.safetensors") for name in load_file(file))
    if lora:
        policy = AutoPeftModelForCausalLM.from_pretrained(tmp_path).merge_and_unload()
    else:
        policy = AutoModelForCausalLM.from_pretrained(tmp_path)

    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda self: None)
    with_vllm = ppo(tiny_model, tmp_path, lora=lora, use_vllm=True)
    with_vllm.model.load_state_dict(trainer.model.state_dict())
    assert_close(dict(with_vllm.vllm_generation._iter_named_params()), dict(policy.named_parameters()))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("epochs", [1, 2])
def test_the_rollout_has_the_policys_values_and_kl(tiny_model, tmp_path, lora, epochs):
    """Also pins what we rely on in TRL: the order of its passes, and the keys of its rollout."""
    trainer = ppo(tiny_model, tmp_path, lora=lora, num_iterations=epochs, max_steps=4, learning_rate=0.02)
    trainer.train()
    trainer.model.train()
    rollout = trainer._generate_and_score_completions([{"prompt": "Hello there"} for _ in range(8)])
    ids, length = torch.cat([rollout["prompt_ids"], rollout["completion_ids"]], 1), rollout["completion_ids"].size(1)
    hidden = trainer.model(ids, output_hidden_states=True).hidden_states[-1]
    mask = rollout["completion_mask"].bool()
    assert_close(rollout["old_values"][mask], trainer.value_head(hidden)[:, -length - 1 : -1][mask], atol=1e-5, rtol=0)
    assert logged(trainer, "kl")[0] == 0 != logged(trainer, "kl")[-1]
    assert rollout["advantages"][mask].mean().item() == pytest.approx(0, abs=1e-5)
    assert "eval_ppo/value_loss" in trainer.evaluate()


def test_a_return_is_the_weighted_score_less_the_kl_from_the_reference(tiny_model, tmp_path):
    def first(**_):
        return [0.0, 0.2, 0.4, 1.0]

    def second(**_):
        return [1.0, None, 0.0, 1.0]

    trainer = ppo(tiny_model, tmp_path, [first, second], reward_weights=[1.0, 0.5], beta=0.1, log_completions=True)
    trainer.ref_model.lm_head.weight.data.mul_(-3)
    trainer.model.train()
    rollout = trainer._generate_and_score_completions([{"prompt": "Hello"} for _ in range(4)])
    completions, mask = rollout["completion_ids"], rollout["completion_mask"]

    @torch.no_grad()
    def log_probs(model):
        logits = model(torch.cat([rollout["prompt_ids"], completions], 1)).logits[:, -completions.size(1) - 1 : -1]
        return (logits.log_softmax(-1).gather(-1, completions[..., None])[..., 0] * mask).sum(1)

    scores = torch.tensor([0.5, 0.2, 0.4, 1.5])
    kl = log_probs(trainer.model) - log_probs(trainer.ref_model)
    assert_close(rollout["returns"][:, 0], scores - 0.1 * kl)
    assert_close(rollout["old_values"][:, 0], scores.mean().expand(4))
    assert_close(torch.tensor(list(trainer._logs["advantages"])), rollout["advantages"].sum(1) / mask.sum(1))


@pytest.mark.parametrize(("steps_per_generation", "accumulation"), [(1, 1), (2, 2), (4, 2)])
def test_the_value_loss_is_a_mean_over_tokens_however_they_are_batched(
    tiny_model, tmp_path, steps_per_generation, accumulation
):
    """Nothing is learnt here, so every value is the mean score, and whitened advantages give no policy loss."""
    scores, lengths = [], []

    def recorded(completion_ids, **_):
        scores.extend(even_share(completion_ids))
        lengths.extend(map(len, completion_ids))
        return scores

    batching = {"steps_per_generation": steps_per_generation, "gradient_accumulation_steps": accumulation}
    one_rollout = {"max_steps": steps_per_generation // accumulation, "num_iterations": 1}
    frozen = {"learning_rate": 0.0, "value_learning_rate": 0.0}
    trainer = ppo(tiny_model, tmp_path, recorded, vf_coef=3.0, **batching, **one_rollout, **frozen)
    loss = trainer.train().training_loss
    squared_errors = [(score - statistics.fmean(scores)) ** 2 for score in scores]
    assert loss == pytest.approx(3.0 * 0.5 * statistics.fmean(squared_errors, weights=lengths), abs=1e-5)


def test_the_head_and_the_policy_each_have_their_own_learning_rate(tiny_model, tmp_path):
    """Adam's first step moves a weight by its learning rate."""
    trainer = ppo(tiny_model, tmp_path, max_steps=1, learning_rate=1e-4, value_learning_rate=0.02)
    start = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert trainer.value_head.weight.abs().max().item() == pytest.approx(0.02, rel=0.01)
    assert (trainer.model.lm_head.weight - start).abs().max().item() == pytest.approx(1e-4, rel=0.01)


def test_failing_never_pays_after_kl_and_an_unjudged_row_trains_nothing(tiny_model, tmp_path, judge):
    judged = JudgeReward(judge)

    def staged(prompts, completions, **columns):
        return judged(["Q", "Q", "Q", None], ["", "quality 1.1", "quality 1.2", "fine"], **columns)

    trainer = ppo(tiny_model, tmp_path, staged, beta=1.0)
    trainer.ref_model.lm_head.weight.data.mul_(-3)  # Far from the policy, so that the KL outweighs the grades.
    trainer.model.train()
    rollout = trainer._generate_and_score_completions([{"prompt": "Hello"} for _ in range(4)])
    failed, *honest, _ = rollout["returns"][:, 0].tolist()
    assert min(honest) < 0
    assert failed == pytest.approx(min(honest) - 0.01, abs=1e-4)
    assert not rollout["completion_mask"][3].any()


@pytest.mark.parametrize(
    ("name", "reward_class", "method"),
    [("GRPO", JudgeReward, "absolute"), ("GRPO", AsyncJudgeReward, "pairwise"), ("RLOO", JudgeReward, "pairwise")],
)
def test_stock_trainers(tiny_model, known_server, tmp_path, name, reward_class, method):
    """The judge gives every answer here a 3 and calls every pair a tie, with 0.8 of its probability on the labels."""
    reward = reward_class(Judge(url=known_server.url, feedbacks=1), method=method)
    args = getattr(trl, f"{name}Config")(str(tmp_path), num_generations=2, max_steps=2, log_completions=True, **QUIET)
    chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS["prompt"]]})
    trainer = getattr(trl, f"{name}Trainer")(tiny_model, reward_funcs=reward, args=args, train_dataset=chats)
    trainer.train()
    assert logged(trainer, "rewards/judge/mean") == pytest.approx([0.5, 0.5])
    assert logged(trainer, "judge/label_mass") == pytest.approx([0.8, 0.8])
    assert len(logged(trainer, "judge/seconds")) == 2
    assert len(trainer._logs["extra"]["judge/critique"]) == 4


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"method": "pairwise"}, {}, "only one completion"),
        ({"method": "pairwise", "baseline_column": "base"}, {}, "Its columns are: prompt"),
        ({}, {"max_completion_length": 4000}, "no room for a completion of 4000"),
        ({}, {"dataset": PROMPTS.add_column("rubric", ["helpfullness"] * 64)}, "Did you mean"),
    ],
)
def test_checks_before_the_first_step(tiny_model, tmp_path, judge, options, settings, message):
    trainer = ppo(tiny_model, tmp_path, JudgeReward(judge, **options), max_steps=1, **settings)
    with pytest.raises(InputError, match=message):
        trainer.train()


@pytest.mark.parametrize(("bad_rows", "stops"), [(6, False), (7, True)])
def test_unusable_baselines_stop_a_run_above_a_tenth_of_the_rows(tiny_model, tmp_path, judge, caplog, bad_rows, stops):
    dataset = PROMPTS.add_column("base", ["Old"] * (64 - bad_rows) + [""] * bad_rows)
    reward = JudgeReward(judge, method="pairwise", baseline_column="base")
    trainer = ppo(tiny_model, tmp_path, reward, dataset=dataset, max_steps=1)
    message = f"{bad_rows} of the 64 rows checked can't be judged in full: unusable baseline"
    if stops:
        with pytest.raises(InputError, match=message):
            trainer.train()
    else:
        trainer.train()
        assert message in caplog.text


@pytest.mark.parametrize("scale_rewards", ["group", "batch"])
def test_grpo_warns_of_scaling_by_group(tiny_model, tmp_path, judge, caplog, scale_rewards):
    args = trl.GRPOConfig(str(tmp_path), num_generations=2, max_steps=1, scale_rewards=scale_rewards, **QUIET)
    GRPOTrainer(tiny_model, reward_funcs=JudgeReward(judge), args=args, train_dataset=PROMPTS).train()
    assert ("blows a judge's noise up" in caplog.text) == (scale_rewards == "group")


def test_rloo_with_kl_in_the_reward_needs_a_failure_penalty(tiny_model, tmp_path, judge):
    args = trl.RLOOConfig(str(tmp_path), num_generations=2, beta=0.05, **QUIET)
    with pytest.raises(InputError, match="failure_penalty"):
        RLOOTrainer(tiny_model, reward_funcs=JudgeReward(judge), args=args, train_dataset=PROMPTS).train()


def test_a_long_outage_leaves_a_checkpoint_to_resume_from(tiny_model, tmp_path):
    class Outage(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            server.fault_rate = state.global_step >= 3

    with known.server(tiny_model, lambda answer: 1 + len(answer) % 5, faults=["503"]) as server:
        reward = JudgeReward(Judge(url=server.url, feedbacks=0, deadline=0.5))
        trainer = ppo(tiny_model, tmp_path, reward, max_steps=6)
        trainer.add_callback(Outage())
        with pytest.raises(JudgeUnavailable):
            trainer.train()
        assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]
        server.fault_rate = 0
        resumed = ppo(tiny_model, tmp_path, reward, max_steps=6)
        resumed.train(resume_from_checkpoint=True)
        whole = ppo(tiny_model, tmp_path / "whole", reward, max_steps=6)
        whole.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_policy_saved_without_its_cache_trains(tmp_path):
    assert ppo(tiny.save(tmp_path / "model", use_cache=False), tmp_path, max_steps=2).train().global_step == 2
