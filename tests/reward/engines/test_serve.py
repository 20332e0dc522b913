"""`serve`, with a stand-in for the vllm command. test_real_vllm.py has the real one."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import real_vllm
import tiny
from paths import HELPERS
from prometheus_reward.engines.vllm import Serving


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


@pytest.mark.parametrize(
    ("flags", "visible", "here"),
    [
        ("", None, 2),
        ("", "5", 1),
        ("", "", 0),
        ("--gpus 0,1,2", "5", 3),
        ("--gpus 0,1,2,3,4,5", None, 4),
        ("--gpus 0,1,2 --tensor-parallel 2", None, 1),
        ("--gpus 0 --tensor-parallel 2", None, 0),
        ("--data-parallel-size-local 1", None, 1),
    ],
)
def test_under_ray_this_machine_gets_the_replicas_that_it_holds(dry_run, monkeypatch, tmp_path, flags, visible, here):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'GPU 0: H100 (UUID: GPU-a)'\necho 'GPU 1: H100 (UUID: GPU-b)'"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    out = dry_run("--ray", "--replicas", 4, *flags.split()).out
    assert "--data-parallel-size 4 --data-parallel-backend ray" in out
    assert re.findall(r"--data-parallel-size-local (\d+)", out) == [str(here)]
    assert "RAY_ADDRESS=auto VLLM_RAY_DP_PACK_STRATEGY=fill" in out


@pytest.mark.skipif(not real_vllm.COMMAND, reason="NOT TESTED AGAINST REAL vLLM: PROMETHEUS_REWARD_VLLM is not set")
def test_vllm_places_the_replicas_on_all_machines(tiny_model):
    def case(machines, replicas, **options):
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(machines[0])))}
        launch = Serving(tiny_model, 64, ray=True, replicas=replicas, **options).launch(visible)
        return {"machines": machines, "words": launch.argv[1:], "variables": launch.variables}

    cases = [case([4], 4), case([2, 8, 8], 12), case([0, 4], 3), case([0, 1], 1), case([8, 4], 5, gpus="0,1")]
    cases += [case([3, 4], 3, tensor_parallel=2)]
    placed = subprocess.check_output(
        [sys.executable, HELPERS / "ray_placement.py", json.dumps(cases)],
        env=os.environ | real_vllm.variables_to_import_vllm(),
    )
    assert json.loads(placed.splitlines()[-1]) == [[4], [2, 8, 2], [0, 3], [0, 1], [2, 3], [2, 4]]


def test_the_cpu_build_gets_small_blocks_unless_a_size_is_given(dry_run, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    assert re.findall(r"--block-size.(\d+)", dry_run().out) == ["32"]
    assert re.findall(r"--block-size.(\d+)", dry_run("--block-size=64").out) == ["64"]


def test_a_named_ray_cluster_is_kept(dry_run, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6380")
    assert "RAY_ADDRESS=127.0.0.1:6380" in dry_run("--ray", "--replicas", 2).out


def test_a_mixture_of_experts_gets_two_gpus_a_replica(dry_run, tmp_path):
    out = dry_run("--gpus", "0,1,2,3", model=tiny.save(tmp_path, "mixtral")).out
    assert "--tensor-parallel-size 2 --data-parallel-size 2" in out
    assert "--tensor-parallel-size 2 --data-parallel-size 3" in dry_run("--ray", "--replicas", 3, model=tmp_path).out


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
