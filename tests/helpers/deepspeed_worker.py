"""What each rank runs in test_deepspeed.py: deepspeed_worker.py MODEL FOLDER URL"""

import gc
import json
import os
import sys
from pathlib import Path

import accelerate.state
import deepspeed
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from prometheus_reward.runtime import Ranks
from prometheus_train.recipes import dpo, online, saved_model
from toy import logged, ppo
from watched_ranks import check_a_watched_run

model, folder, url = sys.argv[1:]
folder = Path(folder)
# Adam divides by the gradient's size, which would turn the rounding noise of a gradient near 0 into a whole step.
STEADY = {"learning_rate": 0.01, "adam_epsilon": 1e-3}
CLOSE = {"rtol": 0, "atol": 2e-5}

# accelerate knows a backend for DeepSpeed only on accelerators, although DeepSpeed runs on CPUs too.
accelerate.state.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes half a minute to compile.


def zero(stage, by_launcher=False):
    """A trainer's settings for this ZeRO stage, or for none. `accelerate launch` asks for it in the environment."""
    unset_hf_deepspeed_config()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = str(by_launcher)
    os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(stage)
    settings = STEADY | {"use_cpu": stage is None}
    if stage is None or by_launcher:
        return settings
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
    # By default, weights as small as these would stay whole. The buckets would take gigabytes.
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    path = folder / f"zero-{stage}-rank-{os.environ['RANK']}.json"
    path.write_text(json.dumps(config))
    return settings | {"deepspeed": str(path)}


def models_in_memory():
    gc.collect()
    return [type(each) for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]


def dpo_rounds(name, **settings):
    """The weights after two rounds, and the held-out completions."""
    output, prompts = folder / name, folder / "prompts.jsonl"
    words = f"""--model_name_or_path {model} --dataset_name {prompts} --heldout_dataset_name {prompts}
        --output_dir {output} --judge_url {url} --feedbacks 0 --rounds 2 --num_generations 4 --max_steps 2
        --max_completion_length 5 --per_device_train_batch_size 1 --gradient_accumulation_steps 2
        --lora_target_modules all-linear --report_to none --disable_tqdm true --bf16 false""".split()
    dpo.main("dpo", [*words, *(f"--{key}={value}" for key, value in settings.items())])
    Ranks().wait()
    assert models_in_memory() == []  # Or each round would leave less of the GPU to the next.
    heldout = json.loads((output / "heldout.json").read_text())["rows"]
    return load_file(output / "model.safetensors"), [(row["before"], row["after"]) for row in heldout]


def check_dpo(lora):
    expected, expected_heldout = dpo_rounds(f"plain-{lora}", use_peft=lora, **zero(None))
    start = load_file(f"{model}/model.safetensors")
    assert max((expected[name] - start[name]).abs().max() for name in start) > 100 * CLOSE["atol"]
    for stage in (2, 3):
        settings = zero(stage, by_launcher=lora and stage == 2)
        weights, heldout = dpo_rounds(f"zero-{stage}-{lora}", use_peft=lora, **settings)
        assert list((folder / f"zero-{stage}-{lora}").glob("round-2/checkpoint-2/global_step2/*zero*"))
        assert_close(weights, expected, **CLOSE)
        assert heldout == expected_heldout


def ppo_run(name, stage, checkpoint=None, **settings):
    settings |= {"max_steps": 4, "steps_per_generation": 2, "num_iterations": 1, "max_completion_length": 3}
    settings |= {"save_strategy": "no" if checkpoint else "steps", "save_steps": 1}
    torch.manual_seed(0)
    trainer = ppo(model, folder / name, model_init_kwargs={"dtype": "float32"}, **settings, **zero(stage))
    trainer.train(checkpoint and str(checkpoint))
    assert trainer.is_deepspeed_enabled == (stage is not None)
    return trainer


def weights_of(trainer):
    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
        return {name: parameter.detach().clone() for name, parameter in trainer.model.named_parameters()}


def check_ppo(name, resume_from, **settings):
    plain_output = folder / f"{name}-plain"
    plain = ppo_run(plain_output.name, None, **settings)
    expected = weights_of(plain)
    assert all(tensor.abs().sum() > 0 for key, tensor in expected.items() if "value_head" in key)
    saved_model.save(plain, plain_output)
    for stage in (2, 3):
        output = folder / f"{name}-zero-{stage}"
        trainer = ppo_run(output.name, stage, **settings)
        assert_close(weights_of(trainer), expected, **CLOSE)
        assert_close(logged(trainer, "ppo/value_loss"), logged(plain, "ppo/value_loss"), **CLOSE)
        saved_model.save(trainer, output)
        resumed = ppo_run("again", stage, output / resume_from, **settings)
        assert_close(weights_of(resumed), expected, **CLOSE)
        for file in ("model.safetensors", "checkpoint-4/value_head.safetensors"):
            assert_close(load_file(output / file), load_file(plain_output / file), **CLOSE)


def online_recipe(name, **settings):
    output = folder / name
    words = f"""--model_name_or_path {model} --dataset_name {folder}/prompts.jsonl --output_dir {output}
        --judge_url {url} --feedbacks 0 --num_generations 2 --max_steps 1 --max_completion_length 3
        --per_device_train_batch_size 2 --report_to none --disable_tqdm true --bf16 false""".split()
    torch.manual_seed(0)
    online.main("grpo", [*words, *(f"--{key}={value}" for key, value in settings.items())])
    Ranks().wait()
    return load_file(output / "model.safetensors")


check_dpo(lora=False)
check_dpo(lora=True)
check_ppo("ahead", "checkpoint-2", rollouts_ahead=1)  # Between two rollouts, with the next one sampled.
check_ppo("lora", "checkpoint-1", lora=True)  # Within a rollout.
assert_close(online_recipe("grpo-plain", **zero(None)), online_recipe("grpo-zero-3", **zero(3)), **CLOSE)
check_a_watched_run(model, folder, url, f"--bf16 false --use_cpu false --deepspeed {zero(3)['deepspeed']}", exact=False)
torch.distributed.barrier()
