"""`prometheus-train ppo`, `grpo`, `rloo` and `dpo`, and the recipes in configs/."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from conftest import read_rows, write_rows
from mock_vllm import MockVLLM
from prometheus_train.recipes import dpo

RECIPES = sorted(path for name in ("ppo", "grpo", "rloo", "dpo") for path in Path("configs").glob(f"{name}-*.yaml"))


@pytest.fixture(scope="module")
def server(tiny_model):
    with MockVLLM(tiny_model, context=16384) as server:
        yield server


@pytest.fixture
def train(run, tiny_model, server, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Question {i}", "base": "Old"} for i in range(8)])

    def train(command, *flags, recipe=None, **settings):
        small = {
            "model_name_or_path": tiny_model,
            "dataset_name": str(prompts),
            "heldout_dataset_name": str(prompts),
            "judge": None,
            "judge_url": server.url,
            "feedbacks": 0,
            "output_dir": str(tmp_path / "out"),
            "max_steps": 2,
            "per_device_train_batch_size": 4,
            "num_generations": 2,
            "max_completion_length": 5,
            "report_to": "none",
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump((recipe or {}) | small | settings))
        return run("prometheus-train", command, "--config", tmp_path / "recipe.yaml", *flags)

    return train


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_runs_at_a_tiny_size(train, tmp_path, path):
    recipe = yaml.safe_load(path.read_text())
    on_cpu = {"use_vllm": False, "bf16": False, "dataset_train_split": None, "heldout_split": None}
    recipe |= {key: value for key, value in on_cpu.items() if key in recipe}
    recipe |= {key: 1 for key in ("gradient_accumulation_steps", "steps_per_generation") if key in recipe}
    ran = train(path.stem.partition("-")[0], recipe=recipe)
    assert ran.status == 0, ran.err
    result = json.loads((tmp_path / "out/heldout.json").read_text())
    assert 1 <= result["after_grade"] <= 5
    assert ("win_rate" in result) == (recipe.get("method") == "pairwise")


def test_a_run_carries_on_and_another_recipe_is_kept_out(train, tmp_path):
    assert train("ppo", "--method", "pairwise", "--baseline_column", "base", save_steps=1).status == 0
    before = [path.read_text() for path in tmp_path.glob("out/heldout-before-*")]
    assert train("ppo", "--method", "pairwise", "--baseline_column", "base", save_steps=1, max_steps=3).status == 0
    state = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"]] in ([], [3])
    assert [path.read_text() for path in tmp_path.glob("out/heldout-before-*")] == before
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


def test_dpo_from_pairs_leaves_long_ones_out_and_says_so(train, tmp_path):
    pairs = [{"prompt": "Q ", "chosen": "yes " * length, "rejected": "no"} for length in (1, 2, 3, 1500)]
    source = str(write_rows(tmp_path / "pairs.jsonl", pairs))
    ran = train("dpo", dataset_name=source, max_length=1000, use_peft=True, judge_url=None, heldout_dataset_name=None)
    assert "1 of 4 pairs are over 1000 tokens" in ran.err
    AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_rounds_resume_and_keep_the_starting_reference(train, tiny_model, server, tmp_path, monkeypatch, lora):
    settings = {"rounds": 2, "use_peft": lora, "learning_rate": 0.01, "logging_steps": 1, "heldout_dataset_name": None}
    assert train("dpo", output_dir=str(tmp_path / "whole"), **settings).status == 0
    start, real_train = load_file(f"{tiny_model}/model.safetensors"), dpo.DPOTrainer.train

    def crash_in_round_two(trainer, *args):
        if trainer.args.output_dir.endswith("2"):
            assert torch.equal(trainer.ref_model.lm_head.weight, start["lm_head.weight"])
            name = "model.layers.0.self_attn.q_proj.weight"
            assert torch.equal(trainer.ref_model.get_parameter(name), start[name])
            raise KeyboardInterrupt
        return real_train(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(dpo.DPOTrainer, "train", crash_in_round_two)
        assert train("dpo", **settings).status == 130
    judged = server.prompts_seen
    assert train("dpo", **settings).status == 0
    assert server.prompts_seen == judged
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")))
    assert read_rows(tmp_path / "out/round-1/pairs.jsonl") != read_rows(tmp_path / "out/round-2/pairs.jsonl")
