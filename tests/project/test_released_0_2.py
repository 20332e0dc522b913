"""What users stored with release 0.2.0 opens whole.

That release wrote the files in released/0.2.0/, and its results in expected/. If a test here fails, fix the code.
Its jobs and runs have a judge whose folder may or may not be a Prometheus, which that release took for one.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import known
from json_lines import read_rows
from prometheus_reward import Judge
from released.write_0_1 import JOB_PROMPTS, job_command, train_command
from released.write_0_2 import CACHED_SETTINGS, STORED, add_models, judgments, mock_server, versus_command
from stored_results import assert_same_judgments, read_json


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    add_models()


def rounded(report):
    return json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 9))


@pytest.mark.parametrize("name", CACHED_SETTINGS)
def test_the_cache_answers(name):
    with mock_server(fingerprint="released", opinion="second", log=[]) as server:
        judge = Judge(url=server.url, cache="cache.sqlite", **CACHED_SETTINGS[name])
        assert_same_judgments(judgments(judge), read_json("expected/served.json")[name])
    assert known.prompts(server) == []


def test_versus_gives_its_report_again_from_the_cache(run):
    released = read_json("versus/report.json")
    with mock_server(fingerprint="released", opinion="second", log=[]) as server:
        ran = run("prometheus-reward", *versus_command(server.url, "versus"), "--judge", "model", "--overwrite")
    assert ran.status == 0, ran.err
    assert known.prompts(server) == []
    report = read_json("versus/report.json")
    del released["rubric"]  # It now says where the rubric comes from.
    assert rounded({key: report[key] for key in released}) == rounded(released)


def test_a_half_finished_job_keeps_its_layout_and_pays_only_for_the_rest(run):
    with mock_server("mistral", log=[]) as server:
        assert run("prometheus-reward", *job_command(server.url, "new.jsonl")).status == 2, "a new job must be told"
        server.log.clear()
        ran = run("prometheus-reward", *job_command(server.url, "best.jsonl"))
    assert ran.status == 0, ran.err

    sent = "\n".join(known.prompts(server))
    assert [prompt for prompt in JOB_PROMPTS if prompt in sent] == JOB_PROMPTS[6:], "six were judged in full"
    for row, released in zip(read_rows(Path("best.jsonl")), read_rows(Path("expected/best.jsonl")), strict=True):
        assert row == released | {"rewards": pytest.approx(released["rewards"])}


@pytest.mark.parametrize(("algorithm", "longer"), [("ppo", ["--max_steps", "12"]), ("dpo", ["--rounds", "3"])])
def test_a_stopped_run_reaches_the_weights_that_it_would_have_and_keeps_its_watch(run, algorithm, longer):
    evaluations = {path: read_json(path) for path in Path(algorithm).glob("watch/evaluation-*.json")}
    with mock_server("mistral", log=[]) as server:
        ran = run("prometheus-train", *train_command(algorithm, server.url))
        assert ran.status == 0, ran.err
        weights = load_file(f"{algorithm}/model.safetensors")
        torch.testing.assert_close(weights, load_file(f"expected/{algorithm}.safetensors"), rtol=0, atol=1e-4)
        assert evaluations
        for path, released in evaluations.items():
            assert rounded(read_json(path)["gradings"]) == rounded(released["gradings"])

        # The first resume has written the folder's recipe anew, and the second must still know it for an old one.
        server.log.clear()
        assert run("prometheus-train", *train_command(algorithm, server.url), *longer).status == 0
    assert any(prompt.rstrip().endswith("[RESULT]") for prompt in known.prompts(server))


def test_the_pickled_arguments_of_a_grpo_checkpoint_open():
    as_released = b"cprometheus_train.safeguards.config\nGRPOConfig\n."
    code = f"import pickle; print(pickle.loads({as_released!r}).rollouts_ahead)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b"0"
