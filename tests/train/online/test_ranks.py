"""Two CPU ranks. The assertions are in rank_worker.py."""

import json

import pytest

from json_lines import read_rows, write_rows
from mock_vllm import MockVLLM
from paths import HELPERS
from two_ranks import on_two_ranks


@pytest.mark.parametrize("scenario", ["ddp", "fsdp"])
def test_ppo(scenario, tiny_model, known_server, tmp_path):
    worker = HELPERS / "rank_worker.py"
    with MockVLLM(tiny_model, fault_rate=1, faults=["503"]) as broken:
        assert on_two_ranks(worker, scenario, tiny_model, tmp_path, known_server.url, broken.url) == [0, 0]


@pytest.mark.parametrize("command", ["ppo", "dpo"])
def test_the_commands(command, tiny_model, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Question {i}"} for i in range(9)])
    with MockVLLM(tiny_model) as server:
        flags = f"""--model_name_or_path {tiny_model} --dataset_name {data} --heldout_dataset_name {data}
            --judge_url {server.url} --feedbacks 0 --output_dir {tmp_path}/out --max_steps 2 --max_completion_length 5
            --per_device_train_batch_size 2 --report_to none --use_cpu true --bf16 false --second_rubric honesty
            {"--rounds 1" if command == "dpo" else "--eval_strategy steps --eval_steps 1"}"""
        assert on_two_ranks("-m", "prometheus_train", command, *flags.split()) == [0, 0]
    assert (tmp_path / "out/model.safetensors").exists()
    prompts = [row["prompt"] for row in read_rows(data)]
    assert [row["prompt"] for row in json.loads((tmp_path / "out/heldout.json").read_text())["rows"]] == prompts
    assert "The second judge likes" in (tmp_path / "out/report.html").read_text()
    if command == "dpo":
        assert [pair["prompt"] for pair in read_rows(tmp_path / "out/round-1/pairs.jsonl")] == prompts
