"""The trainer and a served judge work at once: early submission, and `rollouts_ahead`."""

import threading

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close
from transformers import TrainerCallback

import known
from prometheus_reward import AsyncJudgeReward, InputError, Judge, JudgeReward, JudgeUnavailable
from prometheus_train import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer, RLOOTrainer
from prometheus_train.online import preflight
from toy import PROMPTS, QUIET, even_share, logged

ALGORITHMS = {"ppo": (PPOTrainer, PPOConfig), "grpo": (GRPOTrainer, GRPOConfig), "rloo": (RLOOTrainer, trl.RLOOConfig)}


def trainer_for(algorithm, model, folder, reward, dataset=PROMPTS, options=None, **settings):
    trainer_class, config_class = ALGORITHMS[algorithm]
    settings = QUIET | {"learning_rate": 1e-3, "num_generations": 2, "num_iterations": 1} | settings
    args = config_class(str(folder), **settings)
    return trainer_class(model, reward, args, dataset, PROMPTS.take(4), **options or {})


def by_length(answer):
    return 1 + len(answer) % 5


@pytest.fixture
def server(tiny_model):
    with known.server(tiny_model, by_length, fingerprint="known", faults=["503"], log=[]) as server:
        yield server


@pytest.fixture
def reward(server):
    return JudgeReward(Judge(url=server.url, feedbacks=0, discount_appeals=False, deadline=0.5))


def assert_same_weights(trainer, other):
    assert_close(trainer.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


class Arrivals:
    """Waits until the server has been sent a prompt."""

    def __init__(self, server):
        self._texts, self._changed = [], threading.Condition()
        server.refuses = lambda prompt: self._add(server.tokenizer.decode(prompt))

    def _add(self, text):
        with self._changed:
            self._texts.append(text)
            self._changed.notify_all()

    def wait_for(self, words):
        with self._changed:
            return self._changed.wait_for(lambda: any(words in text for text in self._texts), timeout=20)


NUMBERED = Dataset.from_dict({"prompt": [f"Question {i}?" for i in range(8)]})
ONE_PROMPT_A_ROLLOUT = {"dataset": NUMBERED, "shuffle_dataset": False, "num_generations": 4}


@pytest.mark.parametrize(
    ("algorithm", "reward_class"), [("ppo", JudgeReward), ("grpo", AsyncJudgeReward), ("rloo", JudgeReward)]
)
def test_the_judge_has_the_completions_before_the_reference_runs(tiny_model, tmp_path, server, algorithm, reward_class):
    reward = reward_class(Judge(url=server.url, feedbacks=0), failure_penalty=1)
    trainer = trainer_for(algorithm, tiny_model, tmp_path, reward, beta=0.1, max_steps=3, **ONE_PROMPT_A_ROLLOUT)
    arrivals, arrived = Arrivals(server), []
    trainer.ref_model.register_forward_pre_hook(
        lambda *_: arrived.append(arrivals.wait_for(f"Question {trainer.state.global_step}?"))
    )
    trainer.train()
    assert arrived == [True] * 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("options", [{"length_penalty": 0.1}, {"method": "pairwise"}])
def test_early_judging_changes_no_result_and_costs_no_request(
    tiny_model, tmp_path, server, monkeypatch, algorithm, options
):
    monkeypatch.setattr(preflight, "check", lambda _: None)  # Its trial judgment is made for direct rewards only.

    def train(wrap):
        reward = JudgeReward(Judge(url=server.url, feedbacks=1), failure_penalty=1, **options)
        dataset = PROMPTS.add_column("rubric", ["honesty", "helpfulness"] * 32)
        settings = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
        trainer = trainer_for(algorithm, tiny_model, tmp_path, wrap(reward), dataset, **settings)
        server.log.clear()
        trainer.train()
        return trainer, sorted(known.prompts(server))

    early, sent_early = train(lambda reward: reward)
    late, sent_late = train(lambda reward: lambda **columns: reward(**columns))
    assert_same_weights(early, late)
    assert sent_early == sent_late


def test_rows_that_changed_after_the_submission_are_judged_as_they_are(tiny_model, tmp_path, judge):
    def rewrites(completions, **_):
        completions[:] = ["quality 5"] * len(completions)
        return [0.0] * len(completions)

    trainer = trainer_for("grpo", tiny_model, tmp_path, [rewrites, JudgeReward(judge)], max_steps=1)
    trainer.train()
    assert logged(trainer, "judge/mean") == pytest.approx([1.0])


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_the_judge_has_the_next_rollout_before_each_update(tiny_model, tmp_path, server, reward, algorithm):
    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step < 3:
                arrived.append(arrivals.wait_for(f"Question {state.global_step + 1}?"))

    arrivals, arrived = Arrivals(server), []
    trainer = trainer_for(
        algorithm, tiny_model, tmp_path, reward, rollouts_ahead=1, max_steps=4, **ONE_PROMPT_A_ROLLOUT
    )
    trainer.add_callback(Watch())
    trainer.train()
    assert arrived == [True] * 3
    sent = known.prompts(server)
    assert len(sent) == len(set(sent)), "nothing is judged twice"
    assert not any("Question 4?" in prompt for prompt in sent), "nor what won't be trained on"
    assert len(logged(trainer, "judge/wait_seconds")) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", [{}, {"steps_per_generation": 2, "num_iterations": 2}])
def test_the_same_prompts_are_trained_on_through_several_epochs(tiny_model, tmp_path, stream, shape):
    def prompts_trained_on(ahead):
        def recording(prompts, completion_ids, **_):
            seen.append(list(prompts))
            return even_share(completion_ids)

        seen, dataset = [], PROMPTS.take(9)
        dataset = dataset.to_iterable_dataset() if stream else dataset
        settings = {"rollouts_ahead": ahead, "max_steps": 20, "max_completion_length": 2}
        trainer_for("grpo", tiny_model, tmp_path, recording, dataset, **settings, **shape).train()
        return seen

    assert prompts_trained_on(ahead=1) == prompts_trained_on(ahead=0)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_ratios_and_rewards_are_those_of_the_policy_and_the_tokens_that_were_sampled(tiny_model, tmp_path, algorithm):
    def log_probs(weights, batch):
        model = type(trainer.model).from_pretrained(tiny_model)
        model.load_state_dict(weights, strict=False)
        ids, length = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1), batch["completion_ids"].size(1)
        logits = model(ids).logits[:, -length - 1 : -1]
        return logits.log_softmax(-1).gather(-1, batch["completion_ids"][..., None])[..., 0]

    def recording(completion_ids, **_):
        rewarded.append(sorted(completion_ids))
        return even_share(completion_ids)

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            weights.append({name: each.clone() for name, each in trainer.model.state_dict().items()})
            batches.extend(trainer._buffered_inputs)

    weights, batches, rewarded = [], [], []
    settings = {"rollouts_ahead": 1, "max_steps": 4, "learning_rate": 0.02, **ONE_PROMPT_A_ROLLOUT}
    trainer = trainer_for(algorithm, tiny_model, tmp_path, recording, **settings)
    trainer.add_callback(Watch())
    trainer.train()
    for step, batch in enumerate(batches):
        mask = batch["completion_mask"].bool()
        assert (
            sorted(ids[own].tolist() for ids, own in zip(batch["completion_ids"], mask, strict=True)) == rewarded[step]
        )
        old = batch["old_per_token_logps"][mask]
        assert_close(old, log_probs(weights[max(0, step - 1)], batch)[mask], atol=1e-4, rtol=0)
        assert step == 0 or not torch.allclose(old, log_probs(weights[step], batch)[mask], atol=1e-2)
    if algorithm == "ppo":  # The second rollout was sampled before the first gave the values their offset.
        assert_close(batches[1]["old_values"], torch.full_like(batches[1]["old_values"], trainer.value_head.offset))


@pytest.mark.parametrize(
    ("algorithm", "shape"),
    [
        ("grpo", {}),
        ("ppo", {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2}),
        ("grpo", {"steps_per_generation": 2, "num_iterations": 2}),
    ],
)
def test_a_run_resumed_from_any_checkpoint_matches(tiny_model, tmp_path, reward, algorithm, shape):
    settings = {"rollouts_ahead": 1, "max_steps": 10, "dataset": PROMPTS.take(16 if shape else 6), **shape}
    whole = trainer_for(algorithm, tiny_model, tmp_path, reward, save_strategy="steps", save_steps=1, **settings)
    whole.train()
    for step in (1, 2, 3, 4, 7, 8):
        resumed = trainer_for(algorithm, tiny_model, tmp_path / "again", reward, **settings)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert_same_weights(resumed, whole)


def test_an_extended_run_matches_a_longer_one(tiny_model, tmp_path, reward):
    settings = {"rollouts_ahead": 1, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    trainer_for("ppo", tiny_model, tmp_path, reward, max_steps=2, **settings).train()
    extended = trainer_for("ppo", tiny_model, tmp_path, reward, max_steps=4, **settings)
    extended.train(resume_from_checkpoint=True)
    longer = trainer_for("ppo", tiny_model, tmp_path / "longer", reward, max_steps=4, **settings)
    longer.train()
    assert_same_weights(extended, longer)


@pytest.mark.parametrize(
    "change",
    [
        {"dataset": Dataset.from_dict({"prompt": ["Other"] * 8})},
        {"max_completion_length": 2},
        {"per_device_train_batch_size": 2},
        {"rollouts_ahead": 0},
    ],
)
def test_a_run_resumed_with_a_change_drops_the_stored_rollout(tiny_model, tmp_path, change):
    def recording(completion_ids, **_):
        seen.append(completion_ids)
        return even_share(completion_ids)

    seen, settings = [], {"rollouts_ahead": 1, "max_steps": 3, "learning_rate": 0.05}
    trainer_for("grpo", tiny_model, tmp_path, recording, save_strategy="steps", save_steps=2, **settings).train()
    stored = seen[2]
    trainer_for("grpo", tiny_model, tmp_path, recording, **settings | change).train(str(tmp_path / "checkpoint-2"))
    assert len(seen) == 4
    assert not any(ids in stored for ids in seen[3])


def test_a_rollout_that_cannot_be_stored_safely_is_sampled_anew(tiny_model, tmp_path):
    def rollout_func(prompts, trainer):
        ids = [[10, 11 + i] for i in range(len(prompts))]
        return {"prompt_ids": ids, "completion_ids": ids, "logprobs": None, "span": range(3)}

    settings = {"rollouts_ahead": 1, "save_strategy": "steps", "options": {"rollout_func": rollout_func}}
    trainer_for("grpo", tiny_model, tmp_path, even_share, max_steps=1, **settings).train()
    resumed = trainer_for("grpo", tiny_model, tmp_path, even_share, max_steps=2, **settings)
    assert resumed.train(resume_from_checkpoint=True).global_step == 2


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_an_outage_leaves_a_checkpoint_from_which_the_run_matches(tiny_model, tmp_path, server, reward, algorithm):
    def goes_down(prompt):
        if "Question 3?" in server.tokenizer.decode(prompt):
            server.fault_rate = 1
            return 503

    settings = {"rollouts_ahead": 1, "max_steps": 6, **ONE_PROMPT_A_ROLLOUT}
    server.refuses = goes_down
    with pytest.raises(JudgeUnavailable):
        trainer_for(algorithm, tiny_model, tmp_path, reward, **settings).train()
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1

    server.fault_rate, server.refuses = 0, lambda prompt: None
    resumed = trainer_for(algorithm, tiny_model, tmp_path, reward, **settings)
    resumed.train(resume_from_checkpoint=True)
    whole = trainer_for(algorithm, tiny_model, tmp_path / "whole", reward, **settings)
    whole.train()
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("algorithm", "shape", "last_step"),
    [
        ("ppo", {"num_iterations": 2}, 6),  # As an epoch begins, for which the data loader has drawn a seed.
        ("grpo", {"rollouts_ahead": 1, "num_iterations": 2}, 6),
        ("rloo", {"num_iterations": 2}, 6),
        ("grpo", {"rollouts_ahead": 1, "gradient_accumulation_steps": 2, "steps_per_generation": 1}, 1),
        ("grpo", {"gradient_accumulation_steps": 2, "steps_per_generation": 3}, 1),  # With a batch of the last left.
    ],
)
def test_wherever_the_judge_fails_the_resumed_run_matches(tiny_model, tmp_path, algorithm, shape, last_step):
    def goes_down(completion_ids, trainer_state, **_):
        at_last_step.append(trainer_state.global_step == last_step)
        rollouts_in_a_step = 2 if shape.get("steps_per_generation") == 1 else 1
        if sum(at_last_step) == rollouts_in_a_step:
            raise JudgeUnavailable("down")
        return even_share(completion_ids)

    at_last_step, prompts = [], 6 if last_step == 6 else 24
    settings = {"max_steps": last_step + 2, "dataset": PROMPTS.take(prompts), **shape}
    with pytest.raises(JudgeUnavailable):
        trainer_for(algorithm, tiny_model, tmp_path, goes_down, **settings).train()
    resumed = trainer_for(algorithm, tiny_model, tmp_path, even_share, **settings)
    resumed.train(str(tmp_path / f"checkpoint-{last_step}"))
    whole = trainer_for(algorithm, tiny_model, tmp_path / "whole", even_share, **settings)
    whole.train()
    assert_same_weights(resumed, whole)


def test_a_rollout_without_the_references_pass_is_not_resumed_with_a_kl_penalty(tiny_model, tmp_path):
    settings = {"num_iterations": 2, "save_strategy": "steps"}
    trainer_for("grpo", tiny_model, tmp_path, even_share, max_steps=1, beta=0.0, **settings).train()
    resumed = trainer_for("grpo", tiny_model, tmp_path, even_share, max_steps=2, beta=0.1, **settings)
    assert resumed.train(resume_from_checkpoint=True).global_step == 2


def test_too_few_prompts_for_a_rollout_are_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="takes 2 prompts, but the dataset has 1"):
        trainer_for("grpo", tiny_model, tmp_path, even_share, PROMPTS.take(1), max_steps=1).train()


def test_evaluation_is_of_the_present_policy_and_leaves_the_next_rollout_alone(tiny_model, tmp_path, server, reward):
    settings = {"rollouts_ahead": 1, "max_steps": 3, "per_device_eval_batch_size": 4, **ONE_PROMPT_A_ROLLOUT}
    trainer = trainer_for("ppo", tiny_model, tmp_path, reward, eval_strategy="steps", eval_steps=1, **settings)
    trainer.train()
    assert logged(trainer, "eval_clip_ratio/region_mean") == [0, 0, 0]
    of_training = [prompt for prompt in known.prompts(server) if "Question 2?" in prompt]
    assert len(of_training) == len(set(of_training)) > 0


def test_what_cannot_work_ahead_is_named(tiny_model, tmp_path, caplog):
    with pytest.raises(InputError, match="0 or 1"):
        PPOConfig(str(tmp_path), rollouts_ahead=2, **QUIET)
    trainer = trainer_for("grpo", tiny_model, tmp_path, even_share, rollouts_ahead=1, max_steps=1)
    trainer.train()
    assert "saves no time" in caplog.text
    trainer.environment_factories = {None: object}
    with pytest.raises(InputError, match="environments"):
        trainer.train()
