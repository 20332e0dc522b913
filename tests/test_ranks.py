"""Two CPU ranks. The assertions are in rank_worker.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from conftest import read_rows, write_rows
from mock_vllm import MockVLLM

RUN_WORKER = Path(__file__).with_name("run_worker.py")


def rendezvous_store():
    """Served from here, as by torchrun. A port left free for rank 0 could be taken while that imports torch."""
    listener = socket.create_server(("127.0.0.1", 0))
    return TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())


def on_two_ranks(*words):
    """Both ranks' exit statuses. The words are Python's arguments, of which the first may be a worker's `Path`."""
    if isinstance(words[0], Path):
        words = (RUN_WORKER, *words)
    store = rendezvous_store()
    shared = {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, *map(str, words)]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        return [rank.wait(300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("scenario", ["ddp", "fsdp"])
def test_ppo(scenario, tiny_model, known_server, tmp_path):
    worker = Path(__file__).with_name("rank_worker.py")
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
