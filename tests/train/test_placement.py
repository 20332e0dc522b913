"""Which GPUs models load onto, in which dtype, and when a run is refused. On simulated GPUs and fake tensors."""

import json
import re

import pytest
import torch
import transformers
import trl
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers.training_args import ParallelMode
from trl.trainer.utils import add_fused_lm_head

import prometheus_train
import tiny
from json_lines import write_rows
from paths import HELPERS, ROOT
from prometheus_reward import InputError, Judge
from prometheus_reward.engines import Source
from prometheus_reward.engines.local import model_size
from prometheus_reward.engines.local.loading import check_not_offloaded, load_model
from prometheus_train import placement
from prometheus_train.ppo.value_head import ValueHead
from prometheus_train.recipes import arguments, run_folder
from prometheus_train.recipes.saved_model import SavedModel
from simulated_gpus import EIGHT_WITH_A_JUDGE, H100, UNDER_VLLM, Loading, move_fake, save_without_weights, simulate
from toy import PROMPTS, QUIET, even_share, ppo
from two_ranks import on_two_ranks

USE_THE_FREE_GPUS = "set CUDA_VISIBLE_DEVICES=2,3,4,5,6,7"
SIX = [0, 1, 2, 3, 4, 5]


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    return save_without_weights(tmp_path_factory.mktemp("7b"), "mistral")


@pytest.fixture(scope="module")
def eight_by_seven_b(tmp_path_factory):
    return save_without_weights(tmp_path_factory.mktemp("8x7b"), "mixtral")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return lambda *args, **options: simulate(monkeypatch, tmp_path, *args, **options)


def loading(work, *args, **options):
    with pytest.raises(Loading) as caught:
        work(*args, **options)
    return caught.value


# Models that only run


def test_the_cpu_gets_the_stored_weights(tiny_model):
    model = load_model(Source(tiny_model))
    assert not model.training
    torch.testing.assert_close(model.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)
    assert load_model(Source(tiny_model, device="auto", dtype="bfloat16")).dtype == torch.bfloat16


@pytest.mark.parametrize("device", ["cuda:9", "gpu", "cpu,meta", "cpu,", "meta", "xla"])
def test_a_wrong_device_is_named(device, tiny_model):
    with pytest.raises(InputError, match=r"use the device|only over GPUs"):
        load_model(Source(tiny_model, device=device))


@pytest.mark.parametrize(("shape", "tied"), [("llama", True), ("mixtral", False)])
def test_the_size_comes_from_the_config(shape, tied, tmp_path):
    model = tiny.model(shape, tie_word_embeddings=tied)
    model.config.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    assert model_size(str(tmp_path), dtype="float32", attn_implementation="flash_attention_2").bytes == size
    assert model_size(str(tmp_path), dtype="bfloat16").bytes == size / 2


def test_a_judge_takes_one_gpu_if_that_is_enough(machine, seven_b):
    machine([H100] * 8)
    assert loading(load_model, Source(seven_b)) == Loading("bfloat16", [0])
    assert loading(load_model, Source(seven_b, device="cuda:3")).gpus == [3]


def test_a_judge_is_spread_if_one_gpu_is_too_small(machine, eight_by_seven_b):
    machine([H100, UNDER_VLLM, H100, H100])
    assert loading(load_model, Source(eight_by_seven_b)) == Loading("bfloat16", [0, 2, 3])
    assert loading(SavedModel(eight_by_seven_b, None, False).engine, torch.device("cuda:0"), None).gpus == [0, 2, 3]
    assert loading(load_model, Source(eight_by_seven_b, device="cuda:2,cuda:3")).gpus == [2, 3]
    with pytest.raises(InputError, match=r"at least 93\.4 GB, but cuda:2 has 85\.5 GB .* more GPUs"):
        load_model(Source(eight_by_seven_b, device="cuda:2"))


def test_a_rank_keeps_to_its_own_gpu(machine, monkeypatch, seven_b, eight_by_seven_b):
    machine([H100] * 4)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert loading(load_model, Source(seven_b)).gpus == [2]
    with pytest.raises(InputError, match="cuda:2 has"):
        load_model(Source(eight_by_seven_b))


def test_a_taken_gpu_stops_only_what_cannot_fit(machine, seven_b, tiny_model, caplog):
    machine(EIGHT_WITH_A_JUDGE)
    with pytest.raises(InputError, match=f"another process has taken it.*{USE_THE_FREE_GPUS}"):
        Judge(seven_b).grade(["Hello"], ["Hi"], "helpfulness")
    assert loading(load_model, Source(seven_b, device="auto")).gpus == [2, 3, 4, 5, 6, 7]
    assert loading(load_model, Source(tiny_model)).gpus == [0]
    assert "may run out of memory" in caplog.text


def test_gpus_that_cannot_be_read_count_as_empty(machine, seven_b):
    machine(["[N/A]"])
    assert loading(load_model, Source(seven_b)).gpus == [0]


def test_layers_on_the_disk_are_refused():
    model = tiny.model()
    model.hf_device_map = {"model": 0, "lm_head": "disk"}
    with pytest.raises(InputError, match="don't fit"):
        check_not_offloaded("judge", model)


def test_pairs_stops_before_its_policy_loads(machine, run, seven_b, known_server, tmp_path):
    machine(EIGHT_WITH_A_JUDGE)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hello"}])
    flags = ["-o", tmp_path / "pairs.jsonl", "--url", known_server.url, "--policy", seven_b]
    ran = run("prometheus-reward", "pairs", prompts, *flags)
    assert ran.status
    assert "CUDA_VISIBLE_DEVICES=2,3,4,5,6,7" in ran.err


# Models that train


@pytest.mark.parametrize("algorithm", ["PPO", "GRPO", "RLOO"])
def test_the_readme_keeps_a_policy_off_the_judges_gpus(algorithm, machine, seven_b, tmp_path):
    def build():
        config = getattr(prometheus_train, f"{algorithm}Config", trl.RLOOConfig)
        args = config(str(tmp_path), **QUIET | {"bf16": True, "num_generations": 2})
        getattr(prometheus_train, f"{algorithm}Trainer")(seven_b, even_share, args, PROMPTS)

    readme = (ROOT / "README.md").read_text()
    served, visible = (json.loads(f"[{re.search(rf'{key}([0-9,]+)', readme)[1]}]") for key in ("--gpus ", "DEVICES="))
    free = [UNDER_VLLM if number in served else H100 for number in range(8)]
    machine(free)
    with pytest.raises(InputError, match=USE_THE_FREE_GPUS):
        build()
    machine(free, visible)
    assert loading(build) == Loading("float32", SIX)


def test_a_policy_leaves_out_later_gpus_that_are_taken(machine, seven_b, tmp_path):
    machine(EIGHT_WITH_A_JUDGE[::-1])
    assert loading(ppo, seven_b, tmp_path).gpus == SIX


def test_only_what_is_certain_counts(machine, seven_b, tmp_path):
    """Of 7.24 billion weights, in float32: the policy, its gradients, two moments and the reference."""
    machine([H100])
    with pytest.raises(InputError, match=r"at least 144\.8 GB.*LoRA"):
        ppo(seven_b, tmp_path)
    with pytest.raises(InputError, match=r"at least 115\.9 GB"):
        ppo(seven_b, tmp_path, beta=0.0)
    for lighter in (
        {"lora": True},
        {"optim": "adafactor"},
        {"model_init_kwargs": {"dtype": "bfloat16"}},
        {"model_init_kwargs": {"device_map": {"": 0}}},
    ):
        assert loading(ppo, seven_b, tmp_path, **lighter).gpus == [0]


def test_a_loaded_policy_on_a_taken_gpu_gets_a_warning(machine, tmp_path, caplog):
    policy = tiny.model()
    machine([1, H100])
    placement.check_room_to_train({"model": policy, "args": trl.SFTConfig(str(tmp_path))})
    assert "Training the policy may run out of memory" in caplog.text


def test_under_a_launcher_weights_go_straight_to_the_ranks_gpu(machine, monkeypatch, seven_b, tmp_path):
    machine([H100] * 6)
    monkeypatch.setattr(transformers.TrainingArguments, "parallel_mode", ParallelMode.DISTRIBUTED)
    assert loading(ppo, seven_b, tmp_path, lora=True, bf16=True) == Loading("bfloat16", [0])
    with pytest.raises(InputError, match="FSDP"):
        ppo(seven_b, tmp_path)

    args = trl.GRPOConfig(str(tmp_path), **QUIET | {"num_generations": 2, "beta": 0.1})
    monkeypatch.setattr(transformers.TrainingArguments, "world_size", 2)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    placement.check_room_to_train({"model": seven_b, "args": args})


def recipe_dtype(policy, folder, flags):
    words = f"--model_name_or_path {policy} --output_dir {folder} --bf16 true {flags}".split()
    model, args = arguments.parse("dpo", (trl.ModelConfig, trl.DPOConfig), words)
    arguments.model_options(model, args)
    run_folder.claim(folder, model, args, content=None)
    return args.model_init_kwargs["dtype"]


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("", "float32"),
        ("--use_peft", "bfloat16"),
        ("--use_peft --dtype float32", "float32"),
        ("--use_peft --bf16 false", "float32"),
        ("--use_peft --lora_modules_to_save lm_head", "float32"),
    ],
)
def test_only_frozen_weights_default_to_bfloat16(flags, dtype, machine, tiny_model, tmp_path):
    machine([H100])
    assert recipe_dtype(tiny_model, tmp_path / "run", flags) == dtype


def test_a_run_keeps_the_dtype_that_it_began_with(machine, tiny_model, tmp_path):
    machine([H100])
    recipe_dtype(tiny_model, tmp_path / "run", "--use_peft --dtype float32")
    (tmp_path / "run/some-work").touch()
    assert recipe_dtype(tiny_model, tmp_path / "run", "--use_peft") == "float32"


@pytest.mark.parametrize("command", ["ppo", "dpo", "sft", "distill"])
def test_a_recipe_stops_before_it_loads(command, machine, run, seven_b, known_server, tmp_path):
    machine(EIGHT_WITH_A_JUDGE)
    flags = ["--model_name_or_path", seven_b, "--output_dir", tmp_path / "run"]
    if command != "sft":
        prompts = write_rows(tmp_path / "prompts.jsonl", list(PROMPTS))
        flags += ["--dataset_name", prompts, "--judge_url", known_server.url]
    ran = run("prometheus-train", command, *flags)
    assert ran.status
    assert "CUDA_VISIBLE_DEVICES=2,3,4,5,6,7" in ran.err


def test_dpo_trains_on_the_untaken_gpus(machine, run, seven_b, tmp_path):
    machine(EIGHT_WITH_A_JUDGE[::-1])
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Hello", "chosen": " Hi", "rejected": " No"}])
    flags = ["--model_name_or_path", seven_b, "--dataset_name", pairs, "--output_dir", tmp_path / "run"]
    assert loading(run, "prometheus-train", "dpo", *flags) == Loading("float32", SIX)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("lora", [False, True])
def test_a_spread_policy_gives_its_results_on_the_batchs_gpu(lora, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", move_fake)
    # Fake tensors keep these two apart like GPUs. Fake CUDA tensors can't be sliced in torch's CPU build.
    first, second = torch.device("cpu"), torch.device("cpu:1")
    config = tiny.model().config
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)
    with FakeTensorMode(), torch.no_grad():
        model = transformers.LlamaForCausalLM(config)
        for name, gpu in places.items():  # accelerate can't move fake weights itself.
            model.get_submodule(name).to(gpu)
        policy = dispatch_model(model, places)
        placement._move_output_layer(model, first)
        if lora:
            policy = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", layers_to_transform=[1]))
        add_fused_lm_head(model)
        ids = torch.zeros(2, 5, dtype=torch.long, device=first)
        with ValueHead(policy).recording() as values:
            log_probs = policy(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
        assert model.model(input_ids=ids, use_cache=False).last_hidden_state.device == second
    assert (values[0].device, log_probs.device) == (first, first)


def test_under_fsdp_only_rank_zero_reads_weights(tmp_path):
    tiny.model(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "policy")
    tiny.tokenizer().save_pretrained(tmp_path / "policy")
    assert on_two_ranks(HELPERS / "loading_worker.py", tmp_path / "policy", tmp_path) == [0, 0]


@pytest.mark.parametrize("has_new_name", [False, True])
def test_activation_checkpointing_gets_the_installed_name(has_new_name, monkeypatch):
    attributes = {"activation_checkpointing": False} if has_new_name else {}
    monkeypatch.setattr(arguments, "TrainingArguments", type("TrainingArguments", (), attributes))
    for key in ("{}_checkpointing", "--{}-checkpointing=false", "--{}_checkpointing_kwargs"):
        installed = key.format("activation" if has_new_name else "gradient")
        assert arguments._as_installed(key.format("activation")) == installed
    for other in ("activation_offloading", "--run_name=activation_checkpointing"):
        assert arguments._as_installed(other) == other


def test_activation_checkpointing_works_as_a_key_and_as_a_flag(tmp_path):
    def is_on(*words):
        [args] = arguments.parse("dpo", (trl.DPOConfig,), ["--output_dir", str(tmp_path), *words])
        return getattr(args, arguments._as_installed("activation_checkpointing"))

    (tmp_path / "recipe.yaml").write_text("activation_checkpointing: false")
    assert not is_on("--config", str(tmp_path / "recipe.yaml"))
    assert is_on("--config", str(tmp_path / "recipe.yaml"), "--activation_checkpointing", "true")
