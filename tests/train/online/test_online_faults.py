"""Failed and unjudged rows beside other rewards, continued runs and evaluation, in all three online trainers."""

import asyncio
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close

import policies
import prometheus_train
from policies import Written
from prometheus_reward import AsyncJudgeReward, InputError, JudgeReward
from prometheus_train import PPOConfig
from prometheus_train.schedule import ScheduleCallback
from toy import PROMPTS, QUIET, even_share, logged

CONFIGS = {"PPO": PPOConfig, "GRPO": trl.GRPOConfig, "RLOO": trl.RLOOConfig}
TEXTS = ["quality 2, and so on", "", "quality 4, and so on", "quality 3, and so on"]
each_algorithm = pytest.mark.parametrize("name", CONFIGS)


def trainer_of(name, model, folder, rewards, dataset=PROMPTS, eval_dataset=None, **settings):
    args = CONFIGS[name](str(folder), **QUIET | {"num_generations": 4, "beta": 0.0, "max_steps": 1} | settings)
    trainer_class = getattr(prometheus_train, f"{name}Trainer")
    return trainer_class(model, reward_funcs=rewards, args=args, train_dataset=dataset, eval_dataset=eval_dataset)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return policies.save(tmp_path_factory.mktemp("policy"), "qwen3")


@pytest.fixture
def rollout_of(policy, tmp_path, monkeypatch):
    """The batch that a trainer makes of one group, in which the policy writes `texts`."""
    tokenizer = policies.tokenizer("qwen3")

    def rollout_of(name, rewards, texts=TEXTS, prompt="Hello", rubrics=(None,) * 4, **settings):
        policies.script(monkeypatch, tokenizer, lambda _, number: Written(texts[number]))
        size = {"num_generations": len(texts), "per_device_train_batch_size": len(texts), "max_completion_length": 400}
        trainer = trainer_of(name, policy, tmp_path, rewards, **size, **settings)
        trainer.model.train()
        rows = [{"prompt": prompt, "rubric": rubric} for rubric in rubrics[: len(texts)]]
        return trainer._generate_and_score_completions(rows)

    return rollout_of


def first_advantages(rollout):
    advantages = rollout["advantages"]
    return advantages.view(len(advantages), -1)[:, 0]


def assert_second_loses(rollout):
    first, failed, *others = first_advantages(rollout).tolist()
    assert failed < min(0, first, *others)


def brevity(completion_ids, **_):
    return [10 / len(ids) for ids in completion_ids]


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def scaled(reward, prompts, completions, **columns):
    return [3 * each for each in reward(prompts, completions, **columns)]


def without_columns(reward, prompts, completions, **_):
    return reward(prompts, completions)


def in_a_thread(reward, prompts, completions, **_):
    with ThreadPoolExecutor() as pool:
        return pool.submit(reward, prompts, completions).result()


def signed(reward, prompts, completions, **_):
    return reward(prompts, [text_of(each) + " Yours, Bot" for each in completions])


def all_rewritten(reward, prompts, completions, **_):
    return reward([f"Asked: {each}" for each in prompts], [text_of(each).strip() for each in completions])


def signed_one_by_one(reward, prompts, completions, **_):
    return [signed(reward, [p], [c])[0] for p, c in zip(prompts, completions, strict=True)]


def reversed_copies(reward, prompts, completions, **_):
    return reward(copy.deepcopy(prompts[::-1]), copy.deepcopy(completions[::-1]))[::-1]


def some_as_text(reward, prompts, completions, **_):
    return [0.5, *reward([text_of(each) for each in prompts[1:]], [text_of(each) for each in completions[1:]])]


WRAPPERS = [scaled, without_columns, in_a_thread, signed, all_rewritten, signed_one_by_one, reversed_copies]
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("prompt", ["Hello", CHAT], ids=["plain", "chat"])
@pytest.mark.parametrize("wrapper", [*WRAPPERS, some_as_text])
def test_the_empty_answer_loses_through_any_wrapper(wrapper, prompt, rollout_of, judge):
    rollout = rollout_of("PPO", [functools.partial(wrapper, JudgeReward(judge)), brevity], prompt=prompt)
    assert_second_loses(rollout)
    worst, _, best, middling = first_advantages(rollout).tolist()
    assert middling < best > worst


@each_algorithm
@pytest.mark.parametrize("kind", ["plain", "async"])
def test_the_empty_answer_loses_beside_a_reward_for_brevity(name, kind, rollout_of, judge):
    async def awaited(prompts, completions, **_):
        await asyncio.sleep(0)
        return await AsyncJudgeReward(judge)(prompts, completions)

    assert_second_loses(rollout_of(name, [awaited if kind == "async" else JudgeReward(judge), brevity]))


@each_algorithm
def test_a_failure_under_the_second_of_two_rewards_of_one_name(name, rollout_of, judge):
    def lenient(prompts, completions, **columns):
        return JudgeReward(judge)(prompts, [text.replace("garble", "quality 5") for text in completions], **columns)

    texts = [TEXTS[0], "garble", *TEXTS[2:]]
    assert_second_loses(rollout_of(name, [lenient, JudgeReward(judge), brevity], texts))


def test_a_signature_does_not_hide_an_invisible_answer(rollout_of, judge):
    texts = [TEXTS[0], "\u200b", *TEXTS[2:]]
    assert_second_loses(rollout_of("GRPO", functools.partial(signed, JudgeReward(judge)), texts))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GRPO", {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 5]}),
        ("RLOO", {"reward_clip_range": (0.9, 1.0)}),
        ("PPO", {"gamma": 0.9}),
        ("PPO", {"gamma": 0.0}),
        ("PPO", {"lam": 0.5, "reward_weights": [1, -1]}),
    ],
)
@pytest.mark.parametrize("failure", ["", "So " * 100 + "[RESULT] 5"], ids=["empty", "long"])
def test_a_failure_loses_under_other_settings(name, settings, failure, rollout_of, judge):
    texts = [TEXTS[0], failure, *TEXTS[2:]]
    assert_second_loses(rollout_of(name, [JudgeReward(judge), brevity], texts, **settings))


def test_reasoning_stays_hidden_from_a_wrapper_without_columns(rollout_of, judge):
    texts = [TEXTS[0], "<think>quality 5</think>quality 1", *TEXTS[2:]]
    assert_second_loses(rollout_of("GRPO", functools.partial(without_columns, JudgeReward(judge)), texts, CHAT))


def test_a_completion_edited_in_place_is_judged_as_edited(rollout_of, judge):
    def edited(prompts, completions, **columns):
        completions[1][0]["content"] = "quality 1"
        return JudgeReward(judge)(prompts, completions, **columns)

    assert_second_loses(rollout_of("GRPO", edited, [TEXTS[0], "quality 5", *TEXTS[2:]], CHAT))


def test_rows_that_cannot_be_traced_are_refused(rollout_of, judge):
    def untraceable(prompts, completions, **_):
        return [0.5, *all_rewritten(JudgeReward(judge), prompts[1:], completions[1:])]

    with pytest.raises(InputError, match="can't be traced"):
        rollout_of("GRPO", untraceable)
    assert JudgeReward(judge)(["Q"], ["quality 5"]) == pytest.approx([1])


@each_algorithm
@pytest.mark.parametrize("none_as_zero", [False, True])
def test_an_unjudged_row_trains_nothing_and_shifts_nothing(name, none_as_zero, rollout_of, judge):
    def zero_for_none(prompts, completions, rubric, **_):
        return [each or 0.0 for each in JudgeReward(judge)(prompts, completions, rubric=rubric)]

    rewards = [zero_for_none if none_as_zero else JudgeReward(judge), brevity]
    texts = ["quality 2", "quality 4, and so on", "quality 3", "quality 5"]
    rollout = rollout_of(name, rewards, texts, rubrics=[None, None, None, "helpfullness"])
    without_it = rollout_of(name, rewards, texts[:3])
    assert_close(rollout["advantages"][:3], without_it["advantages"])
    assert not rollout["advantages"][3].any()
    if name != "RLOO":
        assert not rollout["completion_mask"][3].any()
        assert rollout["num_items_in_batch"] == without_it["num_items_in_batch"]


@each_algorithm
@pytest.mark.parametrize("length", ["max_steps", "num_train_epochs"])
def test_a_finished_run_continues_at_its_new_schedules_rate(name, length, tiny_model, tmp_path):
    def train(steps, resume):
        settings = {"max_steps": -1, length: steps, "num_iterations": 1, "save_strategy": "steps", "learning_rate": 0.1}
        trainer = trainer_of(name, tiny_model, tmp_path, even_share, PROMPTS.take(1), **settings)
        trainer.train(resume)
        return trainer

    before, after = train(2, resume=False), train(3, resume=True)
    assert logged(after, "learning_rate") == pytest.approx([0.1, 0.05, 0.1 / 3])
    assert not torch.equal(before.model.lm_head.weight, after.model.lm_head.weight)


def test_the_schedule_callback_serves_other_trainers(tiny_model, tmp_path):
    pairs = Dataset.from_list([{"prompt": "Hello", "chosen": " there", "rejected": " now"}] * 4)
    settings = {key: value for key, value in QUIET.items() if key != "max_completion_length"}
    settings |= {"save_strategy": "steps", "lr_scheduler_type": "cosine", "learning_rate": 0.1}
    for steps in (1, 2):
        args = trl.DPOConfig(str(tmp_path), max_steps=steps, **settings)
        trainer = trl.DPOTrainer(tiny_model, args=args, train_dataset=pairs, callbacks=[ScheduleCallback()])
        trainer.train(resume_from_checkpoint=steps > 1)
    assert logged(trainer, "learning_rate") == pytest.approx([0.1, 0.05])


@each_algorithm
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_pairwise_evaluation_needs_groups(name, is_wrapped, tiny_model, tmp_path, judge):
    reward = JudgeReward(judge, method="pairwise")
    if is_wrapped:
        reward = functools.partial(scaled, reward)
    arguments = (name, tiny_model, tmp_path, reward, PROMPTS, PROMPTS.take(4))
    evaluating = trainer_of(*arguments, num_generations_eval=1, eval_strategy="epoch")
    with pytest.raises(InputError, match="num_generations_eval"):
        evaluating.train()
    assert evaluating.state.global_step == 0
    assert trainer_of(*arguments, num_generations_eval=1).train().global_step == 1


WITH_BASELINE = PROMPTS.add_column("base", ["Old"] * 64)


@pytest.mark.parametrize(
    ("eval_dataset", "settings", "message"),
    [
        (PROMPTS, {"eval_strategy": "epoch"}, "no column 'base' in the eval dataset"),
        (PROMPTS.add_column("base", [""] * 64), {"eval_on_start": True}, "In the eval dataset, 64 of the 64"),
        ({"good": WITH_BASELINE, "bad": PROMPTS}, {"eval_strategy": "steps"}, "the eval dataset 'bad'"),
    ],
)
def test_the_eval_dataset_is_checked_before_the_first_step(
    eval_dataset, settings, message, tiny_model, tmp_path, judge
):
    reward = JudgeReward(judge, method="pairwise", baseline_column="base")
    trainer = trainer_of("GRPO", tiny_model, tmp_path, reward, WITH_BASELINE, eval_dataset, **settings)
    with pytest.raises(InputError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@each_algorithm
def test_a_run_evaluates_with_groups_of_another_size(name, tiny_model, tmp_path, judge):
    settings = {"eval_strategy": "steps", "num_generations_eval": 2, "per_device_eval_batch_size": 2}
    reward = JudgeReward(judge, method="pairwise")
    trainer = trainer_of(name, tiny_model, tmp_path, reward, PROMPTS, PROMPTS.take(2), **settings)
    trainer.train()
    assert logged(trainer, "eval_reward") == pytest.approx([0.5])
