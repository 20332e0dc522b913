"""What the training commands do with a pinned model, with failing rows, and when a run's length changes."""

import json
import logging
import shutil
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers.dynamic_module_utils
import yaml
from safetensors.torch import load_file

import known
import tiny
from collection_rows import ROW
from json_lines import read_rows, write_rows
from prometheus_reward import Judge
from recipe_runs import compare_heldout, grade_of, read_heldout
from two_ranks import on_two_ranks

PAIR = {"prompt": "Q ", "chosen": "yes", "rejected": "no"}
TOO_LONG = "Too long. " * 3000
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def prompts(count):
    return [{"prompt": [{"role": "user", "content": f"Question {i}"}]} for i in range(count)]


@pytest.fixture(scope="module")
def server(tiny_model):
    with known.server(tiny_model, grade_of) as server:
        yield server


@pytest.fixture
def file_of(tmp_path):
    return lambda name, rows: str(write_rows(tmp_path / f"{name}.jsonl", rows))


@pytest.fixture
def recipe(tiny_model, server, tmp_path, file_of):
    """Writes a command's smallest recipe, changed by `settings`."""
    judged = {"judge_url": server.url, "feedbacks": 0}
    sampled = judged | {"dataset_name": file_of("prompts", prompts(4)), "num_generations": 2}
    sampled |= {"max_completion_length": 5, "per_device_train_batch_size": 4}
    rollouts = [row | {"completions": ["A", "a longer answer"]} for row in prompts(3)]
    own_keys = {
        "sft": {"feedback_dataset": file_of("graded", [ROW])},
        "distill": judged | {"dataset_name": file_of("rollouts", rollouts), "cheats_per_prompt": 0},
    }

    def recipe(command, out="out", **settings):
        small = {"model_name_or_path": tiny_model, "output_dir": str(tmp_path / out), "max_steps": 1}
        small |= {"learning_rate": 0.01, "report_to": "none", "use_cpu": True, "bf16": False}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(small | own_keys.get(command, sampled) | settings))
        return tmp_path / "recipe.yaml"

    return recipe


@pytest.fixture
def train(run, recipe):
    def train(command, status=0, **settings):
        ran = run("prometheus-train", command, "--config", recipe(command, **settings))
        assert ran.status == status, ran.err
        return ran.err

    return train


@pytest.fixture
def pinned(tiny_model, tmp_path, monkeypatch):
    """A hub cache in which `v1` is the tiny model, and `main` has other weights, another template and less context."""
    repository = tmp_path / "hub/models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("v1", "1" * 40), ("main", "2" * 40)):
        (repository / "refs" / name).write_text(commit)
    shutil.copytree(tiny_model, repository / "snapshots" / ("1" * 40))
    main = tiny.save(repository / "snapshots" / ("2" * 40), seed=1, max_position_embeddings=8)
    Path(main, "chat_template.jinja").write_text("Newer. " + tiny.CHAT_TEMPLATE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return {"model_name_or_path": "acme/tiny", "model_revision": "v1"}


def read_json(path):
    return json.loads(path.read_bytes())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "adapter"),
    [("grpo", "."), ("dpo", "round-1/adapter"), ("sft", "adapter"), ("distill", "adapter")],
)
def test_a_revision_gives_what_its_files_give_in_a_folder(train, pinned, file_of, tmp_path, command, adapter):
    settings = {"use_peft": True}
    if command in ("grpo", "dpo"):
        settings |= {"heldout_dataset_name": file_of("heldout", prompts(2))}
    if command == "dpo":
        settings |= {"rounds": 2}
    by_name, by_folder = tmp_path / "by-name", tmp_path / "by-folder"
    for folder, model in ((by_name, pinned), (by_folder, {})):
        torch.manual_seed(0)
        train(command, out=folder.name, **settings | model)

    [weights] = by_folder.glob("*.safetensors")
    torch.testing.assert_close(load_file(by_name / weights.name), load_file(weights))
    assert (by_name / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE
    config = read_json(by_name / adapter / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", "v1")
    assert read_json(by_name / "recipe.json")["model_name_or_path"] == "acme/tiny"
    loaded_again = [Judge(each / adapter, feedbacks=0).grade(["Q"], ["A"])[0].probs for each in (by_name, by_folder)]
    assert loaded_again[0] == pytest.approx(loaded_again[1])
    if "heldout_dataset_name" in settings:
        assert read_heldout(by_name) == read_heldout(by_folder)
    if command == "dpo":
        assert read_json(by_name / "round-2/adapter/adapter_config.json")["revision"] is None


@pytest.mark.parametrize("command", ["dpo", "sft"])
def test_a_model_with_its_own_code_is_trusted_throughout(train, tiny_model, file_of, tmp_path, monkeypatch, command):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    model = shutil.copytree(tiny_model, tmp_path / "own")
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    own = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (model / "config.json").write_text(json.dumps(read_json(model / "config.json") | own))
    settings = {"model_name_or_path": str(model), "use_peft": True, "lora_target_modules": ["q_proj"]}
    if command == "dpo":
        settings |= {"rounds": 2, "heldout_dataset_name": file_of("heldout", prompts(1))}
    try:
        train(command, trust_remote_code=True, **settings)
    finally:
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]
    assert (tmp_path / "out/own.py").read_text() == OWN_CODE


def test_a_loading_option_that_only_the_trainer_would_follow_is_refused(train):
    assert "`subfolder`" in train("dpo", status=2, model_init_kwargs={"subfolder": "small"})


def test_a_dpo_round_in_which_most_prompts_fail_does_not_train(train, file_of, tmp_path):
    data = file_of("long", prompts(2) + [{"prompt": TOO_LONG}] * 3)
    said = train("dpo", status=1, dataset_name=data)
    assert "3 of 5 prompts of round 1 failed. The commonest cause, in 3: prompt too long" in said
    assert not list(tmp_path.glob("out/**/*.safetensors"))
    train("dpo", dataset_name=data, max_failure_rate=0.6)


def test_failed_prompts_are_counted_over_all_ranks(recipe, file_of, tmp_path):
    """All of the first rank's prompts fail, which is half of them."""
    data = file_of("long", [{"prompt": TOO_LONG}] * 3 + prompts(3))
    assert on_two_ranks("-m", "prometheus_train", "dpo", "--config", recipe("dpo", dataset_name=data)) == [0, 0]
    assert read_rows(tmp_path / "out/round-1/pairs.jsonl")


def test_dpo_stops_if_most_pairs_are_too_long(train, file_of):
    data = file_of("pairs", [PAIR] + [PAIR | {"chosen": "so " * 50}] * 2)
    assert "2 of 3 pairs failed" in train("dpo", status=1, dataset_name=data, max_length=20)


def test_sft_stops_if_most_rows_of_either_dataset_fail(train, file_of):
    datasets = {
        "feedback_dataset": file_of("good", [ROW] * 4),
        "preference_dataset": file_of("bad", [ROW] + [ROW | {"orig_preference": "neither"}] * 2),
    }
    assert "The commonest cause, in 2: bad orig_preference" in train("sft", status=1, **datasets)
    train("sft", max_failure_rate=0.7, **datasets)


@pytest.mark.parametrize(("bad", "cause"), [("", "empty"), ("garble", "label"), (TOO_LONG, "too long")], ids=range(3))
def test_distill_stops_if_most_rollouts_fail(train, file_of, bad, cause):
    data = file_of("bad", [row | {"completions": ["Fine", bad, bad]} for row in prompts(3)])
    said = train("distill", status=1, dataset_name=data)
    assert cause in said.partition("4 of 6 rollouts failed")[2]


def test_distill_counts_every_sample_of_a_prompt_that_fails(train, tiny_model, file_of):
    data = file_of("long", prompts(1) + [{"prompt": TOO_LONG + end} for end in "AB"])
    settings = {"policy": tiny_model, "num_generations": 4, "max_completion_length": 5}
    settings |= {"dataset_name": data, "heldout_dataset_name": file_of("heldout", [{"prompt": "Other"}])}
    assert "8 of 12 rollouts failed" in train("distill", status=1, **settings)


@pytest.mark.parametrize("case", ["dpo on pairs", "dpo in rounds", "sft", "distill"])
def test_eval_strategy_logs_a_heldout_loss(train, file_of, tmp_path, case):
    settings = {
        "dpo on pairs": {"dataset_name": file_of("pairs", [PAIR]), "heldout_dataset_name": file_of("more", [PAIR])},
        "dpo in rounds": {"heldout_dataset_name": file_of("heldout", [{"prompt": f"Other {i}"} for i in range(4)])},
        "sft": {"heldout_feedback_dataset": file_of("rows", [ROW])},
        "distill": {},
    }
    train(case.split()[0], eval_strategy="steps", eval_steps=1, **settings[case])
    [state] = tmp_path.glob("out/**/checkpoint-1/trainer_state.json")
    [loss] = [line["eval_loss"] for line in read_json(state)["log_history"] if "eval_loss" in line]
    assert loss > 0
    if case == "dpo in rounds":
        assert {pair["prompt"][:5] for pair in read_rows(tmp_path / "out/round-1/heldout-pairs.jsonl")} == {"Other"}


@pytest.mark.parametrize("command", ["ppo", "dpo", "sft"])
def test_eval_strategy_without_heldout_rows_is_refused_before_any_work(train, tmp_path, command):
    assert "heldout_" in train(command, status=2, eval_strategy="epoch")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["rloo", "dpo", "sft", "distill"])
def test_a_trainers_own_error_is_not_blamed_on_the_model(train, command):
    said = train(command, status=2, use_peft=True, lora_target_modules=["no_such_layer"])
    assert "no_such_layer" in said
    assert "Can't load" not in said


def test_before_and_after_are_averaged_over_the_same_rows(tiny_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("prometheus_train"), "propagate", True)
    caplog.set_level(logging.INFO, "prometheus_train")
    rows = [
        {"prompt": "Q", "before": "quality 3", "after": "quality 3"},
        {"prompt": "Unreadable", "before": "quality 2", "after": "garble"},
        {"prompt": "Over the judge's budget", "before": "quality 4", "after": TOO_LONG},
        {"prompt": "Not sampled", "before": None, "after": "quality 5"},
    ]
    with known.server(tiny_model) as server:
        compare_heldout(Judge(url=server.url, feedbacks=0), None, rows, tmp_path)
    result = read_heldout(tmp_path)
    assert (result["before_grade"], result["after_grade"]) == pytest.approx((3, (3 + 1 + 1) / 3))
    assert result["win_rate"] == pytest.approx((0.5 + 0 + 0) / 3)
    assert (result["left_out"], result["before_unreadable"], result["after_unreadable"]) == (1, 0, 2)
    assert "1 of 4 matchups from the win rate, and 1 from the grades" in caplog.text


@pytest.mark.parametrize(("command", "samples"), [("grpo", 1), ("rloo", 3)])
def test_heldout_samples_is_exact(train, file_of, tmp_path, command, samples):
    train(command, heldout_dataset_name=file_of("heldout", prompts(2)), heldout_samples=samples)
    rows = read_heldout(tmp_path / "out")["rows"]
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in prompts(2) for _ in range(samples)]


@pytest.mark.parametrize(
    ("command", "first", "changes"),
    [
        ("dpo", {"rounds": 2}, [{"rounds": 1}, {"rounds": None}, {"max_steps": 2}]),
        ("grpo", {"max_steps": 2, "save_strategy": "no"}, [{"max_steps": 1}]),
        ("sft", {"max_steps": -1, "num_train_epochs": 2}, [{"num_train_epochs": 1}, {"max_steps": 1}]),
    ],
)
def test_a_length_that_would_undo_work_or_do_none_is_refused(train, tmp_path, command, first, changes):
    train(command, **first)
    files = files_in(tmp_path / "out")
    for change in changes:
        assert "another `output_dir`" in train(command, status=2, **first | change)
    assert files_in(tmp_path / "out") == files


def test_a_stopped_run_may_be_shortened_but_not_below_its_last_checkpoint(train, file_of, tmp_path):
    settings = {"dataset_name": file_of("pairs", [PAIR]), "save_steps": 1}
    train("dpo", max_steps=4, **settings)
    assert "own pairs" in train("dpo", status=2, max_steps=4, rounds=1, **settings)
    named = str(tmp_path / "out/checkpoint-1")
    assert "overwrite" in train("dpo", status=2, max_steps=2, resume_from_checkpoint=named, **settings)
    for name in ("finished", "model.safetensors", "checkpoint-3/trainer_state.json", "checkpoint-4/trainer_state.json"):
        (tmp_path / "out" / name).unlink()
    assert "overwrite" in train("dpo", status=2, max_steps=1, **settings)
    train("dpo", max_steps=3, **settings)
    assert read_json(tmp_path / "out/checkpoint-3/trainer_state.json")["max_steps"] == 3


@pytest.mark.parametrize("command", ["dpo", "sft", "distill"])
def test_a_step_added_to_a_finished_run_learns(train, file_of, tmp_path, command):
    settings = {"dataset_name": file_of("pairs", [PAIR])} if command == "dpo" else {}
    for steps in (1, 2):
        train(command, max_steps=steps, logging_steps=1, **settings)
    log = read_json(tmp_path / "out/checkpoint-2/trainer_state.json")["log_history"]
    assert [line["learning_rate"] for line in log if "learning_rate" in line] == pytest.approx([0.01, 0.005])
