"""The benchmark and the deployment script, at a size that only shows that they run."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_eval import prompts

from json_lines import write_rows


@pytest.fixture
def data(tmp_path):
    def row(i):
        fields = {
            "instruction": f"Q{i // 4}",
            "response": f"A{i}",
            "reference_answer": "R",
            "rubric": prompts.HONESTY_RUBRIC,
        }
        return {"instruction": prompts.ABSOLUTE_PROMPT.format(**fields), "gpt4_score": [3]}

    return write_rows(tmp_path / "bench.json", map(row, range(8)))


def test_the_benchmark_runs_every_method(tiny_model, data, capsys):
    import benchmark

    methods = "peer-1,peer-3,loop,0-response-last,3-published"
    benchmark.judge(str(data), tiny_model, load="mt-bench,rl-8-short", rows="9", methods=methods, critique_tokens=3)
    _header, _rule, *lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert [row[:3] for row in rows] == [
        [load, "9", method] for load in ("mt-bench", "rl-8-short") for method in methods.split(",")
    ]

    # A speed-up is the quotient of two speeds in the table, as far as their rounding allows.
    speeds = {(load, method): float(speed) for load, _, method, _, speed, _ in rows}
    for load, _, method, _, _, ratios in rows:
        baselines = ["peer-1", "peer-3", "loop"] if method in ("0-response-last", "3-published") else []
        expected = {baseline: speeds[load, method] / speeds[load, baseline] for baseline in baselines}
        shown = {baseline: float(ratio) for ratio, baseline in re.findall(r"([\d.]+)x ([\w-]+)", ratios)}
        assert shown == pytest.approx(expected, rel=0.03, abs=0.02)


def test_the_benchmark_times_whole_runs(tiny_model, known_server, capsys):
    import benchmark

    methods = "peer,grpo,grpo+ahead,ppo+ahead"
    benchmark.training(tiny_model, known_server.url, methods, rollouts=2, completion_tokens=3, critiques=1)
    _header, _rule, *lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert [row[0] for row in rows] == methods.split(",")
    assert all(float(waiting) <= float(total) for _, total, waiting, _ in rows)


def test_split_gpus_runs_judge_and_trainer_and_ends_both(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    stand_in = tmp_path / "vllm"
    stand_in.write_text(
        f'#!/bin/sh\necho "$$ $CUDA_VISIBLE_DEVICES" > {tmp_path}/seen\n'
        f'exec {sys.executable} scripts/mock_vllm.py "$2" {port}\n'
    )
    stand_in.chmod(0o755)
    (tmp_path / "cpu.yaml").write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nuse_cpu: true\n")
    recipe = f"judge: overridden\nuse_vllm: true\nmodel_name_or_path: {tiny_model}\nfeedbacks: 0\n"
    (tmp_path / "recipe.yaml").write_text(recipe)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{i}"} for i in range(8)])
    flags = (
        f"--dataset_name {rows} --output_dir {tmp_path}/run --max_steps 1 --max_completion_length 4 --report_to none"
    )
    settings = {"PORT": str(port), "SERVE_FLAGS": f"--vllm {stand_in}", "ACCELERATE_CONFIG": str(tmp_path / "cpu.yaml")}
    command = ["scripts/split-gpus.sh", "0,1", "2", "ppo", tmp_path / "recipe.yaml", *flags.split()]
    subprocess.run([*command, "--judge", tiny_model, "--use_vllm", "false"], env=os.environ | settings, check=True)
    pid, gpus = (tmp_path / "seen").read_text().split()
    assert (gpus, psutil.pid_exists(int(pid))) == ("0,1", False)
    assert (tmp_path / "run/model.safetensors").exists()


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="this environment has vLLM")
@pytest.mark.parametrize(
    "command", ["scripts/split-gpus.sh 0 1 ppo configs/ppo-gpu.yaml", "bash configs/slurm/ppo.sbatch"]
)
def test_without_vllm_a_deployment_stops_before_it_starts_the_judge(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    ran = subprocess.run(command.split(), env=os.environ | {"PATH": path}, capture_output=True, text=True)
    [message] = ran.stderr.splitlines()
    assert (ran.returncode, message.endswith('pip install ".[train,vllm]"')) == (1, True)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo", "dpo"])
def test_a_gpu_recipe_samples_with_vllm_away_from_the_judges_port(algorithm):
    recipe = yaml.safe_load(Path(f"configs/{algorithm}-gpu.yaml").read_text())
    assert recipe["use_vllm"]
    assert not recipe["judge_url"].endswith(f":{recipe['vllm_server_port']}")
