"""`serve`, with a stand-in for the vllm command. test_real_vllm.py has the real one."""

import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import tiny


@pytest.fixture
def dry_run(run, tiny_model):
    return lambda *flags, model=tiny_model: run("prometheus-reward", "serve", "--judge", model, "--dry-run", *flags)


def fingerprint(ran):
    return next(word for word in shlex.split(ran.out) if word.startswith("weights-"))


def test_the_command(dry_run, tiny_model):
    out = dry_run("--gpus", "2,3", "--fp8", "--gpu-memory-utilization", "0.8").out
    assert out.startswith(f"CUDA_VISIBLE_DEVICES=2,3 vllm serve {tiny_model} --host 127.0.0.1")
    for part in (
        "--max-model-len 4096",
        "-prefix-caching",
        "--generation-config vllm",
        "--data-parallel-size 2",
        "fp8",
    ):
        assert part in out
    assert out.endswith("--gpu-memory-utilization 0.8\n")
    assert "--data-parallel-size 4 --data-parallel-backend ray" in dry_run("--ray", "--replicas", 4).out


def test_a_mixture_of_experts_gets_two_gpus_a_replica(dry_run, tmp_path):
    out = dry_run("--gpus", "0,1,2,3", model=tiny.save(tmp_path, "mixtral")).out
    assert "--tensor-parallel-size 2 --data-parallel-size 2" in out


def test_the_fingerprint_follows_the_weights(dry_run, tmp_path):
    first = fingerprint(dry_run(model=tiny.save(tmp_path)))
    assert fingerprint(dry_run("--port", 9, "--max-num-seqs", 8, model=tmp_path)) == first
    changed = [
        dry_run("--fp8", model=tmp_path),
        dry_run("--dtype=half", model=tmp_path),
        dry_run(model=tiny.save(tmp_path, seed=1)),
    ]
    assert len({first, *map(fingerprint, changed)}) == 4


def test_another_address_needs_a_key_which_is_never_shown(dry_run, monkeypatch):
    for flags in (["--host", "0.0.0.0"], ["--hos", "0.0.0.0"], ["--api_key=s3cret"], ["--config", "vllm.yaml"]):
        refused = dry_run(*flags)
        assert refused.status == 2
        assert "s3cret" not in refused.err
    monkeypatch.setenv("PROMETHEUS_REWARD_API_KEY", "s3cret")
    keyed = dry_run("--host", "0.0.0.0")
    assert "--middleware" in keyed.out
    assert "s3cret" not in keyed.out + keyed.err


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(tiny_model, tmp_path, stop):
    stand_in = tmp_path / "vllm"
    stand_in.write_text("#!/bin/sh\nsleep 600 &\nsleep 600 &\nwait\n")
    stand_in.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    serve = psutil.Popen(
        [
            sys.executable,
            "-m",
            "prometheus_reward.cli",
            "serve",
            "--judge",
            tiny_model,
            "--vllm",
            stand_in,
            "--port",
            port,
        ]
    )
    while len(family := serve.children(recursive=True)) < 4:
        assert serve.poll() is None
        time.sleep(0.1)
    serve.send_signal(stop)
    serve.wait(30)
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [
        process for process in alive if process.status() != psutil.STATUS_ZOMBIE and process.name() in ("sleep", "vllm")
    ] == []


def test_a_port_in_use_and_a_crash_are_reported(tiny_model):
    command = [
        sys.executable,
        "-m",
        "prometheus_reward.cli",
        "serve",
        "--judge",
        tiny_model,
        "--vllm",
        "false",
        "--port",
    ]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command.append(str(taken.getsockname()[1]))
        assert "Choose another --port" in subprocess.run(command, capture_output=True, text=True).stderr
    assert "vLLM ended with status 1" in subprocess.run(command, capture_output=True, text=True).stderr
