"""What `internals.py` relies on in TRL and transformers. When an upgrade breaks one of these, start there."""

import argparse
import atexit
import inspect

import pytest
import torch
import trl
from accelerate.state import AcceleratorState
from torch.testing import assert_close
from trl.generation.vllm_generation import VLLMGeneration

from prometheus_train import GRPOTrainer, PPOConfig, PPOTrainer, RLOOTrainer, internals
from toy import PROMPTS, QUIET, even_share

ROWS = [{"prompt": "Hi"}] * 2 + [{"prompt": "A longer question, which needs no padding"}] * 2


def trainer_of(trainer_class, config_class, model, folder, **settings):
    return trainer_class(
        model, even_share, config_class(str(folder), **QUIET | {"num_generations": 2} | settings), PROMPTS
    )


@pytest.mark.parametrize(
    ("hooks", "trl_class"),
    [
        (internals.OnlineHooks, trl.GRPOTrainer),
        (internals.OnlineHooks, trl.RLOOTrainer),
        (internals.DPOHooks, trl.DPOTrainer),
    ],
)
def test_our_private_methods_override_trls_and_our_public_ones_hide_none(hooks, trl_class):
    for name, ours in vars(hooks).items():
        if not name.startswith("_"):
            assert not hasattr(trl_class, name), name
        elif inspect.isfunction(ours) and not name.startswith("__"):
            parameters = list(inspect.signature(ours).parameters)
            assert "args" in parameters or len(parameters) == len(
                inspect.signature(getattr(trl_class, name)).parameters
            )


def test_the_names_that_only_gpus_or_several_ranks_reach_exist():
    assert callable(VLLMGeneration._iter_model_params)
    assert callable(AcceleratorState._reset_state)
    assert callable(atexit._run_exitfuncs)
    parser = argparse.ArgumentParser()
    parser.add_argument("--many", nargs="+")
    parser.add_argument("--one")
    assert internals.keys_that_take_lists(parser) == {"many"}


@pytest.mark.parametrize("classes", [(GRPOTrainer, trl.GRPOConfig), (RLOOTrainer, trl.RLOOConfig)])
def test_generated_names_each_of_trls_results(classes, tiny_model, tmp_path):
    trainer = trainer_of(*classes, tiny_model, tmp_path)
    generated, tokenizer = trainer.sample_rows(ROWS).generated, internals.tokenizer_of(trainer)
    assert generated.prompt_ids == [tokenizer(row["prompt"])["input_ids"] for row in ROWS]
    assert generated.completions == tokenizer.batch_decode(generated.completion_ids, skip_special_tokens=True)
    assert (generated.tool_mask, generated.images, generated.extra_columns or {}) == (None, None, {})


@pytest.mark.parametrize("settings", [{}, {"pad_to_multiple_of": 16}, {"mask_truncated_completions": True}])
def test_our_old_policy_pass_gives_what_trls_own_does(settings, tiny_model, tmp_path):
    trainer = trainer_of(GRPOTrainer, trl.GRPOConfig, tiny_model, tmp_path, num_iterations=2, **settings)
    trainer.model.train()
    by_trl = trainer.run_rollout(ROWS)["old_per_token_logps"]
    assert_close(trainer.policy_log_probs(ROWS, trainer.rollout.generated), by_trl, rtol=0, atol=0)


@pytest.mark.parametrize("iterations", [1, 2])
def test_the_old_policy_runs_once_and_never_stands_in_for_the_reference(iterations, tiny_model, tmp_path):
    trainer = trainer_of(PPOTrainer, PPOConfig, tiny_model, tmp_path, num_iterations=iterations, beta=0.1)
    passes = []
    for name, model in (("policy", trainer.model), ("reference", trainer.ref_model)):
        model.register_forward_pre_hook(
            lambda _, __, inputs, name=name: passes.append(name) if "labels" in inputs else None, with_kwargs=True
        )
    trainer.model.train()
    with torch.no_grad():
        trainer.run_rollout(ROWS)
    assert passes == ["policy", "reference"]


def test_the_model_card_names_ppo(tiny_model, tmp_path):
    trainer_of(PPOTrainer, PPOConfig, tiny_model, tmp_path).create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert "PPO" in card and "GRPO" not in card
