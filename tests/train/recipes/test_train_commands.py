"""`prometheus-train ppo`, `grpo`, `rloo` and `dpo`, and the recipes in configs/."""

import copy
import functools
import re
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from trl import DPOTrainer

import known
from json_lines import read_rows, write_rows
from prometheus_reward import Judge
from prometheus_reward.rows import RubricChoice
from prometheus_train.recipes import run_folder
from prometheus_train.recipes.dpo.sampling import Samplers
from recipe_runs import compare_heldout, grade_of, read_heldout, server, train  # noqa: F401

RECIPES = sorted(path for name in ("ppo", "grpo", "rloo", "dpo") for path in Path("configs").glob(f"{name}-*.yaml"))


@pytest.fixture
def steps_trained(monkeypatch):
    """The number of every optimizer step that any trainer takes."""
    steps, training_step = [], Trainer.training_step

    def counted(trainer, *args, **kwargs):
        steps.append(trainer.state.global_step + 1)
        return training_step(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", counted)
    return steps


@torch.no_grad()
def preference_for_chosen(folder, pairs):
    """For each pair, the policy's log-probability of the chosen completion less that of the rejected."""
    policy, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def log_prob(text):
        ids = tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids
        return -policy(ids, labels=ids).loss * (ids.size(1) - 1)

    return torch.stack([log_prob(p["prompt"] + p["chosen"]) - log_prob(p["prompt"] + p["rejected"]) for p in pairs])


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_runs_at_a_tiny_size(train, tmp_path, path):
    recipe = yaml.safe_load(path.read_text())
    on_cpu = {"use_vllm": False, "bf16": False, "dataset_train_split": None, "heldout_split": None}
    recipe |= {key: value for key, value in on_cpu.items() if key in recipe}
    recipe |= {key: 1 for key in ("gradient_accumulation_steps", "steps_per_generation") if key in recipe}
    ran = train(path.stem.partition("-")[0], recipe=recipe)
    assert ran.status == 0, ran.err
    result = read_heldout(tmp_path / "out")
    for side in ("before", "after"):
        grades = [grade_of(row[side]) for row in result["rows"]]
        assert [row[f"{side}_grade"] for row in result["rows"]] == pytest.approx(grades, abs=1e-4)
        assert result[f"{side}_grade"] == pytest.approx(statistics.fmean(grades), abs=1e-4)
    assert ("win_rate" in result) == (recipe.get("method") == "pairwise")


@pytest.mark.parametrize("command", ["ppo", "grpo", "rloo", "dpo"])
def test_before_is_the_starting_policy_and_after_the_trained_one(train, tmp_path, command):
    def heldout_after_training(learning_rate):
        folder = tmp_path / f"at-{learning_rate}"
        assert train(command, output_dir=str(folder), learning_rate=learning_rate).status == 0
        rows = read_heldout(folder)["rows"]
        return [row["before"] for row in rows], [row["after"] for row in rows]

    start, untrained = heldout_after_training(0.0)
    before, after = heldout_after_training(0.05)
    assert before == start == untrained
    assert after != start


def test_measuring_the_heldout_prompts_does_not_change_training(train, tmp_path):
    assert train("ppo", learning_rate=0.01).status == 0
    assert train("ppo", learning_rate=0.01, output_dir=str(tmp_path / "plain"), heldout_dataset_name=None).status == 0
    measured, plain = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "plain"))
    torch.testing.assert_close(measured, plain, rtol=0, atol=0)


@pytest.mark.parametrize("command", ["ppo", "grpo", "rloo", "dpo"])
def test_a_run_resumes_from_its_last_checkpoint_or_a_named_one(train, tmp_path, steps_trained, command):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Q ", "chosen": "yes", "rejected": "no"}] * 8)
    settings = {"dataset_name": str(pairs), "heldout_dataset_name": None, "save_steps": 1}
    assert train(command, max_steps=2, **settings).status == 0
    assert train(command, max_steps=3, **settings).status == 0
    assert steps_trained == [1, 2, 3]
    named = str(tmp_path / "out/checkpoint-1")
    assert train(command, max_steps=3, resume_from_checkpoint=named, **settings).status == 0
    assert steps_trained == [1, 2, 3, 2, 3]


def test_the_last_checkpoint_is_the_highest_that_was_saved_in_full(tmp_path):
    for step in (9, 10, 11, 12):
        (tmp_path / f"checkpoint-{step}").mkdir()
    for step, state in {9: "{}", 10: "{}", 11: ""}.items():
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(state)
    assert run_folder.last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-10")


def test_a_folder_with_other_files_is_left_alone(train, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_text("Last week's model")
    assert "aren't from this run" in train("ppo").err
    assert (tmp_path / "out/model.safetensors").read_text() == "Last week's model"


def test_a_run_carries_on_and_another_recipe_is_kept_out(train, tmp_path):
    train = functools.partial(train, learning_rate=0.05)  # Enough to change what the policy samples.
    assert train("ppo", "--method", "pairwise", "--baseline_column", "base", save_steps=1).status == 0
    before = [row["before"] for row in read_heldout(tmp_path / "out")["rows"]]
    assert train("ppo", "--method", "pairwise", "--baseline_column", "base", save_steps=1, max_steps=3).status == 0
    assert [row["before"] for row in read_heldout(tmp_path / "out")["rows"]] == before
    assert "finished already" in train("ppo", "--method", "pairwise", "--baseline_column", "base", max_steps=3).err
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Edited", "base": "Old"}] * 8)
    assert "another dataset" in train("ppo", "--method", "pairwise", "--baseline_column", "base").err
    other = train("ppo", rubric="honesty")
    assert other.status == 2
    assert "another rubric" in other.err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rubric": "helpfullness"}, "Did you mean"),
        ({"learning_rat": 1}, "learning_rat"),
        ({"column": "prompt=question"}, "Its columns are: prompt, base"),
        ({"model_name_or_path": "./no/such/model"}, "Can't load"),
    ],
)
def test_a_slip_is_one_message(train, settings, message):
    ran = train("ppo", **settings)
    assert ran.status == 2
    assert message in ran.err


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_from_pairs_learns_the_chosen_and_leaves_long_pairs_out(train, tiny_model, tmp_path, lora):
    pairs = [{"prompt": "Q", "chosen": " yes" * length, "rejected": " no"} for length in (1, 2, 3)]
    too_long = [pairs[0] | {side: " so" * 1500} for side in ("chosen", "rejected")]
    source = str(write_rows(tmp_path / "pairs.jsonl", pairs + too_long))
    without_judge = {"judge_url": None, "heldout_dataset_name": None}
    ran = train("dpo", dataset_name=source, max_length=1000, use_peft=lora, learning_rate=0.003, **without_judge)
    assert "2 of 5 pairs are over 1000 tokens" in ran.err
    gains = preference_for_chosen(tmp_path / "out", pairs) - preference_for_chosen(tiny_model, pairs)
    assert gains.min() > 0.1


def test_each_dpo_round_learns_what_the_judge_prefers(train, tiny_model, tmp_path):
    assert train("dpo", rounds=2, max_steps=4, learning_rate=0.001, heldout_dataset_name=None).status == 0
    start = tiny_model
    for folder in (tmp_path / "out/round-1", tmp_path / "out/round-2"):
        pairs = read_rows(folder / "pairs.jsonl")
        assert {grade_of(pair["chosen"]) > grade_of(pair["rejected"]) for pair in pairs} == {True}
        gains = preference_for_chosen(folder, pairs) - preference_for_chosen(start, pairs)
        assert gains.mean() > 1
        start = folder
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path / "out", folder)))


@pytest.mark.parametrize("reference", ["start", "previous"])
def test_round_two_trains_round_ones_policy_against_the_named_reference(
    train, tiny_model, tmp_path, monkeypatch, reference
):
    policies, references, real_train = [], [], DPOTrainer.train

    def recorded(trainer, *args):
        policies.append(copy.deepcopy(trainer.model.state_dict()))
        references.append(trainer.ref_model.state_dict())
        return real_train(trainer, *args)

    monkeypatch.setattr(DPOTrainer, "train", recorded)
    assert train("dpo", rounds=2, reference_policy=reference, learning_rate=0.01, heldout_dataset_name=None).status == 0
    start, round_one = (
        load_file(f"{tiny_model}/model.safetensors"),
        load_file(tmp_path / "out/round-1/model.safetensors"),
    )
    torch.testing.assert_close(policies, [start, round_one])
    torch.testing.assert_close(references, [start, start if reference == "start" else round_one])


def test_each_dpo_round_samples_the_latest_policy_with_a_new_seed(train, tiny_model, tmp_path, monkeypatch):
    open_sampler = create_autospec(Samplers.open, side_effect=Samplers.open)
    monkeypatch.setattr(Samplers, "open", open_sampler)
    assert train("dpo", rounds=2, learning_rate=0.0, heldout_dataset_name=None).status == 0
    assert [call.args[1] for call in open_sampler.call_args_list] == [tiny_model, str(tmp_path / "out/round-1")]
    assert read_rows(tmp_path / "out/round-1/pairs.jsonl") != read_rows(tmp_path / "out/round-2/pairs.jsonl")


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_rounds_resume_and_keep_the_starting_reference(
    train, tiny_model, server, tmp_path, monkeypatch, steps_trained, lora
):
    settings = {"rounds": 2, "use_peft": lora, "learning_rate": 0.01, "logging_steps": 1, "heldout_dataset_name": None}
    assert train("dpo", output_dir=str(tmp_path / "whole"), **settings).status == 0
    start, real_train = load_file(f"{tiny_model}/model.safetensors"), DPOTrainer.train

    def crash_in_round_two(trainer, *args):
        if trainer.args.output_dir.endswith("2"):
            assert torch.equal(trainer.ref_model.lm_head.weight, start["lm_head.weight"])
            name = "model.layers.0.self_attn.q_proj.weight"
            assert torch.equal(trainer.ref_model.get_parameter(name), start[name])
            raise KeyboardInterrupt
        return real_train(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(DPOTrainer, "train", crash_in_round_two)
        assert train("dpo", **settings).status == 130
    judged = server.prompts_seen
    steps_trained.clear()
    assert train("dpo", **settings).status == 0
    assert server.prompts_seen == judged
    assert steps_trained == [1, 2]
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")))


def test_the_heldout_report_weighs_rubrics_and_takes_the_win_rate_of_after(tiny_model, tmp_path):
    """Under the first rubric the judge sees each answer's quality, and under the second nothing but 3s and ties."""
    with known.server(tiny_model) as server:
        by_quality = server.probs

        def by_rubric(prompt, labels):
            if "Is it polite?" not in server.tokenizer.decode(prompt):
                return by_quality(prompt, labels)
            return [0.4, 0.4] if len(labels) == 2 else [0, 0, 0.8, 0, 0]

        server.probs = by_rubric
        rubrics = RubricChoice(rubrics={"Is it of good quality?": 3, "Is it polite?": 1}).load()
        rows = [
            {"prompt": "Q", "before": "quality 1", "after": "quality 5"},
            {"prompt": "R", "before": "quality 2", "after": "quality 3"},
            {"prompt": "Too long to judge. " * 2000, "before": "quality 5", "after": "quality 1"},
        ]
        compare_heldout(Judge(url=server.url, feedbacks=0), rubrics, rows, tmp_path)

    result = read_heldout(tmp_path)
    assert [row["before_grade"] for row in result["rows"]] == pytest.approx([1.5, 2.25, None])
    assert [row["after_grade"] for row in result["rows"]] == pytest.approx([4.5, 3, None])
    assert (result["before_grade"], result["after_grade"]) == pytest.approx((1.875, 3.75))
    assert (result["before_unjudged"], result["after_unjudged"]) == (1, 1)
    wins_on_quality = torch.tensor([5.0 - 1, 3 - 2]).sigmoid().mean().item()
    assert result["win_rate"] == pytest.approx(0.75 * wins_on_quality + 0.25 * 0.5)


def test_help_does_not_wait_for_torch():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "prometheus_train", "--help"], capture_output=True, text=True
    )
    assert "online PPO" in imports.stdout
    assert not re.search(r"\| +torch$", imports.stderr, re.MULTILINE)
