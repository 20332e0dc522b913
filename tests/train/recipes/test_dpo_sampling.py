"""How `pairs --policy` and DPO rounds sample: through vLLM, beside the judge, and past midnight."""

import asyncio
import datetime
import importlib.util

import pytest
import torch
from safetensors.torch import load_file
from transformers.utils import chat_template_utils
from trl.generation.vllm_generation import VLLMGeneration

import known
import policies
import real_vllm
from json_lines import read_rows, write_rows
from mock_vllm import MockVLLM
from paths import HELPERS
from policies import Written, train_flags
from prometheus_reward import JudgeError
from prometheus_reward.engines import sampler
from prometheus_reward.engines.local.local_engine import LocalEngine
from prometheus_reward.engines.vllm import VLLMEngine
from prometheus_reward.jobs import context, runner
from prometheus_train.recipes.dpo.training import Training
from two_ranks import on_two_ranks


def questions(folder, count):
    rows = [{"prompt": [{"role": "user", "content": f"Question {i}"}]} for i in range(count)]
    return write_rows(folder / "prompts.jsonl", rows)


def dpo_flags(policy, data, judge, **settings):
    small = {"judge_url": judge.url, "feedbacks": 0, "num_generations": 2, "max_completion_length": 12}
    return train_flags(policy, data, data.parent / "out", **small | settings)


def make_pairs(run, command, policy, data, judge):
    """How the command ran, and the file with its pairs."""
    if command == "dpo":
        return run("prometheus-train", "dpo", *dpo_flags(policy, data, judge)), data.parent / "out/round-1/pairs.jsonl"
    output = data.parent / "pairs.jsonl"
    flags = ["--policy", policy, "-n", 2, "--max-tokens", 12, "--url", judge.url, "--feedbacks", 0]
    return run("prometheus-reward", "pairs", data, "-o", output, *flags), output


def good_and_bad(prompt, number):
    return Written(f"quality {1 + 4 * number}")


# Through vLLM


@pytest.mark.skipif(not real_vllm.COMMAND, reason="NOT TESTED AGAINST REAL vLLM: PROMETHEUS_REWARD_VLLM is not set")
def test_a_vllm_in_each_rank_has_each_rounds_weights(tiny_model, tmp_path, monkeypatch):
    for name, value in real_vllm.variables_to_import_vllm().items():
        monkeypatch.setenv(name, value)
    data = questions(tmp_path, 8)
    settings = {"use_vllm": True, "vllm_max_model_length": 64, "rounds": 2, "heldout_dataset_name": data}
    settings |= {"num_generations": 4, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    with known.hashed_server(tiny_model) as judge:
        flags = dpo_flags(tiny_model, data, judge, **settings)
        assert on_two_ranks(HELPERS / "dpo_vllm_worker.py", *flags) == [0, 0]
    assert len(read_rows(tmp_path / "out/round-2/pairs.jsonl")) > 4


def test_a_server_gets_each_rounds_weights_before_its_prompts(run, tiny_model, known_server, tmp_path, monkeypatch):
    """TRL sends weights only between GPUs, so that step is recorded in place of being run."""
    sent = []

    def write(prompt, seed):
        return f"quality {1 + 2 * (seed % 2)}.{len(sent)}"

    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda self: None)
    monkeypatch.setattr(VLLMGeneration, "sync_weights", lambda self: sent.append(dict(self._iter_named_params())))
    with MockVLLM(tiny_model, write=write) as server:
        settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": server.port, "rounds": 2}
        settings |= {"use_peft": True, "lora_target_modules": "all-linear", "learning_rate": 0.01}
        ran = run("prometheus-train", "dpo", *dpo_flags(tiny_model, questions(tmp_path, 2), known_server, **settings))
    assert ran.status == 0, ran.err
    start, trained = (load_file(f"{folder}/model.safetensors") for folder in (tiny_model, tmp_path / "out/round-1"))
    torch.testing.assert_close(sent, [start, trained])
    for number in (1, 2):
        pairs = read_rows(tmp_path / f"out/round-{number}/pairs.jsonl")
        assert [pair["chosen_sampled_text"] for pair in pairs] == [f"quality 3.{number}"] * 2


def test_the_judges_server_never_gets_the_policys_weights(run, tiny_model, known_server, tmp_path):
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_host": "localhost"}
    flags = dpo_flags(tiny_model, questions(tmp_path, 2), known_server, vllm_server_port=known_server.port, **settings)
    ran = run("prometheus-train", "dpo", *flags)
    assert ran.status == 2
    assert "is the judge's server" in ran.err


@pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="vLLM is installed")
def test_a_run_that_lacked_vllm_can_start_again_without(run, tiny_model, known_server, tmp_path, monkeypatch):
    flags = dpo_flags(tiny_model, questions(tmp_path, 2), known_server)
    ran = run("prometheus-train", "dpo", *flags, "--use_vllm")
    assert ran.status == 2
    assert "Can't sample with vLLM" in ran.err
    policies.script(monkeypatch, known_server.tokenizer.pretrained, good_and_bad)
    assert run("prometheus-train", "dpo", *flags).status == 0


# Beside the judge


@pytest.mark.parametrize("command", ["pairs", "dpo"])
def test_the_policy_samples_while_the_judge_works(run, command, tiny_model, tmp_path, monkeypatch):
    """Each waits for the other: the 5th prompt for the judge to begin, and the judge for the 11th to be sampled."""
    judge_began, sampled_ahead, sampled = asyncio.Event(), asyncio.Event(), []
    sample, read = LocalEngine.sample, VLLMEngine.read

    async def waiting_sample(engine, requests, sampling):
        if len(sampled) + len(requests) >= 5:
            await asyncio.wait_for(judge_began.wait(), 20)
        sampled.extend(requests)
        if len(sampled) >= 11:
            sampled_ahead.set()
        return await sample(engine, requests, sampling)

    async def waiting_read(engine, requests, labels):
        judge_began.set()
        await asyncio.wait_for(sampled_ahead.wait(), 20)
        return await read(engine, requests, labels)

    def pairs_with(name, *patches):
        (tmp_path / name).mkdir()
        with monkeypatch.context() as patched, known.hashed_server(tiny_model, fingerprint=name) as judge:
            for patch in patches:
                patched.setattr(*patch)
            ran, file = make_pairs(run, command, tiny_model, questions(tmp_path / name, 14), judge)
        assert ran.status == 0, ran.err
        return read_rows(file)

    monkeypatch.setattr(runner, "CANDIDATES_A_BATCH", 2)  # One prompt.
    monkeypatch.setattr(Training, "run", lambda *_, **__: None)
    at_once = pairs_with("at-once", (LocalEngine, "sample", waiting_sample), (VLLMEngine, "read", waiting_read))
    assert len(at_once) > 4
    assert at_once == pairs_with("in-turns", (context.Context, "batches_in_flight", 1))


# Past midnight


@pytest.fixture(scope="module")
def dated_policy(tmp_path_factory):
    return policies.save(tmp_path_factory.mktemp("dated"), "smollm3")


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return cls(2031, 7, day)

        monkeypatch.setattr(chat_template_utils, "datetime", Clock)
        monkeypatch.setattr(sampler, "datetime", Clock)

    return set_day


@pytest.mark.parametrize("command", ["pairs", "dpo"])
def test_the_next_day_resumes_and_trains_on_what_was_sampled(
    run, command, dated_policy, known_server, set_day, tmp_path, monkeypatch
):
    async def outage(*_):
        raise JudgeError("The judge is gone.")

    tokenizer, data = policies.tokenizer("smollm3"), questions(tmp_path, 3)
    sampled, trained = policies.script(monkeypatch, tokenizer, good_and_bad), policies.record_dpo_tokens(monkeypatch)
    set_day(19)
    with monkeypatch.context() as patched:
        patched.setattr(VLLMEngine, "read", outage)
        assert "is gone" in make_pairs(run, command, dated_policy, data, known_server)[0].err
    assert len(sampled) == 6
    assert "19 July 2031" in sampled[0]

    set_day(20)
    ran, file = make_pairs(run, command, dated_policy, data, known_server)
    assert ran.status == 0, ran.err
    assert len(sampled) == 6
    if command == "pairs":
        assert run("prometheus-train", "dpo", *train_flags(dated_policy, file, tmp_path / "out")).status == 0
    assert [tokenizer.decode(pair["prompt_ids"]) for pair in trained] == sampled[::2]
