"""What users stored with release 0.1.0 opens whole.

That release wrote the files in released/0.1.0/, and its results in expected/. If a test here fails, fix the code.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import known
from json_lines import read_rows
from prometheus_reward import Judge
from released.write_0_1 import (
    CACHED_SETTINGS,
    JOB_PROMPTS,
    STORED,
    UNFINISHED_PROMPTS,
    job_command,
    judgments,
    mock_server,
    train_command,
)
from stored_results import assert_same_judgments, read_json

# The changelog's upgrade steps. The discount is off since the mock's random probabilities would look like appeals.
AS_RELEASED = ["--layout", "published", "--no-discount-appeals"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.fixture
def modules_run():
    """The torch modules whose forward pass has run."""
    modules = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: modules.append(module)):
        yield modules


@pytest.mark.parametrize("name", CACHED_SETTINGS)
def test_the_cache_answers_for_a_server(name):
    with mock_server(fingerprint="released", opinion="second") as server:
        judge = Judge(url=server.url, cache="cache.sqlite", discount_appeals=False, **CACHED_SETTINGS[name])
        assert_same_judgments(judgments(judge), read_json("expected/served.json")[name])
        assert server.prompts_seen == 0


@pytest.mark.parametrize("name", CACHED_SETTINGS)
def test_with_the_discount_the_cache_still_answers_and_only_decoys_are_sent(name):
    with known.server("model", fingerprint="released", log=[]) as server:
        judge = Judge(url=server.url, cache="cache.sqlite", **CACHED_SETTINGS[name])
        assert_same_judgments(judgments(judge), read_json("expected/served.json")[name])
    assert server.prompts_seen > 0
    assert known.prompts(server) == []


@pytest.mark.parametrize("name", CACHED_SETTINGS)
def test_the_cache_answers_for_a_model_in_this_process(name, modules_run):
    judge = Judge("model", device="cpu", cache="cache.sqlite", discount_appeals=False, **CACHED_SETTINGS[name])
    assert_same_judgments(judgments(judge), read_json("expected/in-process.json")[name])
    assert not modules_run
    judge.grade(["A new prompt"], ["A new answer"])
    assert modules_run, "the hook must see a judgment that isn't cached"


@pytest.mark.parametrize("command", ["sft", "distill"])
def test_judge_json_still_decides_how_its_model_judges(command):
    shutil.copy(f"{command}/judge.json", "model")
    with mock_server() as server:
        assert Judge(url=server.url).settings.discount_appeals, "a file without the key leaves the default"
        judge = Judge(url=server.url, discount_appeals=False)
        assert_same_judgments(judgments(judge), read_json(f"expected/{command}.json"))
        # One token a digit: within the default `max_length`, but over the file's.
        [too_long] = judge.grade(["Count"], ["1234567890" * 200])
    assert "too long" in too_long.error


def test_a_half_finished_job_pays_only_for_the_rest(run):
    with mock_server(log=[]) as server:
        ran = run("prometheus-reward", *job_command(server.url, "best.jsonl"), *AS_RELEASED)
    assert ran.status == 0, ran.err

    sent = "\n".join(known.prompts_and_decoys(server))
    assert [prompt for prompt in JOB_PROMPTS if prompt in sent] == UNFINISHED_PROMPTS
    for row, released in zip(read_rows(Path("best.jsonl")), read_rows(Path("expected/best.jsonl")), strict=True):
        released["rewards"] = pytest.approx(released["rewards"])
        assert {column: row[column] for column in released} == released
    assert not Path("best.jsonl.partial").exists()


@pytest.mark.parametrize("algorithm", ["ppo", "dpo"])
def test_a_stopped_run_reaches_the_weights_that_it_would_have(run, algorithm):
    """PPO stopped inside its last rollout, and DPO after round 1, with the pairs of round 2 judged.

    The judge has changed its opinion since, so a run that judges any of that again ends at other weights.
    """
    [stored_before] = Path(algorithm).glob("heldout-before-*")
    [stored_weights] = Path(algorithm).glob("*/model.safetensors")
    saved_at = stored_weights.stat().st_mtime_ns
    with mock_server(opinion="second") as server:
        ran = run("prometheus-train", *train_command(algorithm, server.url))
    assert ran.status == 0, ran.err

    weights = load_file(f"{algorithm}/model.safetensors")
    torch.testing.assert_close(weights, load_file(f"expected/{algorithm}.safetensors"), rtol=0, atol=1e-4)
    assert stored_weights.stat().st_mtime_ns == saved_at, "finished steps were trained again"
    heldout = read_json(f"{algorithm}/heldout.json")["rows"]
    assert [row["before"] for row in heldout] == read_json(f"expected/{algorithm}-before.json")
    assert list(Path(algorithm).glob("heldout-before-*")) == [stored_before], "the completions were sampled again"


@pytest.mark.parametrize(("algorithm", "longer"), [("ppo", ["--max_steps", "12"]), ("dpo", ["--rounds", "3"])])
def test_a_run_keeps_its_reward_when_it_is_resumed_a_second_time(run, algorithm, longer):
    """The first resume writes the folder's recipe anew, and the second must still know it for an old one."""
    with mock_server(log=[]) as server:
        for flags in ([], longer):
            server.log.clear()
            ran = run("prometheus-train", *train_command(algorithm, server.url), *flags)
            assert ran.status == 0, ran.err
            sent = known.prompts_and_decoys(server)
            assert sent
            assert not any(map(known.is_decoy, sent))
            assert all(prompt.rstrip().endswith("[RESULT]") for prompt in sent), "the layout must stay Prometheus's"


@pytest.mark.parametrize("algorithm", ["ppo", "dpo"])
def test_a_run_folder_still_keeps_another_recipe_out(run, algorithm):
    with mock_server() as server:
        ran = run("prometheus-train", *train_command(algorithm, server.url), "--feedbacks", "1")
    assert ran.status == 2
    assert "another feedbacks" in ran.err
