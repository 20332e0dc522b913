"""Trouble with a server, a cache or a command line never becomes a wrong number, and loses no work."""

import asyncio
import math
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

import known
from json_lines import read_rows, write_rows
from mock_vllm import MockVLLM, hashed_probs
from prometheus_reward import InputError, Judge, JudgeError, JudgeReward, JudgeUnavailable
from prometheus_reward.engines.local import LocalEngine
from prometheus_reward.engines.vllm import retries
from prometheus_reward.judging import connect

ANSWERS = ["quality 5", "quality 2", "quality 4"]
STRUCK = ["quality 5 poison", "quality 2", "quality 4"]


def command(name, source, output, server, *flags):
    return ["prometheus-reward", name, source, "-o", output, "--url", server.url, "--feedbacks", "0", *flags]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retries, "_short_backoff", lambda state: 0, raising=False)


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in.jsonl", [{"prompt": "Q", "completion": answer} for answer in ANSWERS])


@pytest.mark.parametrize("status", ["302", "400", "401", "404", "409", "422"])
def test_an_occasional_refusal_is_tried_again(tiny_model, status):
    with known.server(tiny_model, fault_rate=0.45, faults=[status], ranks=2) as server:
        judge = Judge(url=server.url, feedbacks=1)
        assert [grade.reward for grade in judge.grade(["Q"] * 3, ANSWERS)] == pytest.approx([1, 0.25, 0.75])
    assert server.faults_made[status]


@pytest.mark.parametrize(
    ("status", "fingerprint", "from_the_start"),
    [(302, None, False), (302, None, True), (405, "known", True), (400, "known", False), (404, "known", False)],
)
def test_a_server_that_refuses_everything_stops_the_job(tiny_model, status, fingerprint, from_the_start):
    with known.server(tiny_model, fingerprint=fingerprint) as server:
        judge = Judge(url=server.url, feedbacks=0)
        if not from_the_start:
            connect(judge)
        server.refuses = lambda prompt: status
        with pytest.raises(JudgeUnavailable, match=f"refuses every request.*HTTP {status}"):
            judge.grade(["Q"] * 3, ANSWERS)


def test_a_server_that_can_do_only_trivial_prompts_stops_the_job(tiny_model, monkeypatch):
    monkeypatch.setattr("prometheus_reward.engines.scheduler._MAX_FAULTS_IN_A_ROW", 3, raising=False)
    server = known.server(tiny_model, refuses=lambda prompt: 413 if len(prompt) > 100 else None)
    with server, pytest.raises(JudgeUnavailable, match="HTTP 413"):
        Judge(url=server.url, feedbacks=0).grade(["Q"] * 3, ANSWERS)


@pytest.fixture
def poisoned(request, tiny_model):
    """A server that fails on every prompt with the word "poison"."""
    server = known.server(tiny_model, write=lambda prompt, seed: f"quality {1 + seed % 2}")
    sound_probs = server.probs

    def has_poison(prompt):
        return "poison" in server.tokenizer.decode(prompt)

    if request.param == "nan":
        server.probs = lambda *each: [math.nan] * len(each[1]) if has_poison(each[0]) else sound_probs(*each)
    else:
        server.refuses = lambda prompt: request.param if has_poison(prompt) else None
    with server:
        yield server


@pytest.mark.parametrize("poisoned", [400, 500, "nan"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"method": "pairwise"}, {"method": "pairwise", "baseline_column": "baseline"}])
def test_a_completion_that_the_server_fails_on_leaves_its_group_unjudged(poisoned, options):
    # However short the deadline, a server that works is not taken for one that is down.
    reward = JudgeReward(Judge(url=poisoned.url, feedbacks=0, deadline=0), **options)
    rewards = reward(prompts=["P"] * 3 + ["Q"] * 3, completions=STRUCK + ANSWERS, baseline=["quality 3"] * 6)
    assert rewards[:3] == [None] * 3
    assert rewards[3] > rewards[5] > rewards[4]


@pytest.mark.parametrize("poisoned", [400], indirect=True)
@pytest.mark.parametrize("method", ["absolute", "pairwise"])
def test_no_winner_is_picked_beside_a_candidate_that_the_server_fails_on(run, poisoned, tmp_path, method):
    rows = [{"prompt": "P", "completions": STRUCK}, {"prompt": "Q", "completions": ANSWERS}]
    source = write_rows(tmp_path / "in.jsonl", rows)
    for name in ("best-of-n", "pairs"):
        ran = run(*command(name, source, tmp_path / f"{name}.jsonl", poisoned, "--method", method))
        assert "1 with an error" in ran.err
    assert [row["best"] for row in read_rows(tmp_path / "best-of-n.jsonl")] == [None, 0]
    assert [(row["prompt"], row["chosen"]) for row in read_rows(tmp_path / "pairs.jsonl")] == [("Q", "quality 5")]


@pytest.mark.parametrize("poisoned", [400], indirect=True)
def test_a_served_policy_is_tried_again_and_fails_one_prompt_alone(run, poisoned, known_server, tmp_path):
    poisoned.fault_rate, poisoned.faults = 0.45, ["400", "409"]
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": text} for text in ("poison", *"ABCDEFGH")])
    flags = ["--policy-url", poisoned.url, "-n", "2", "--max-tokens", "20"]
    run(*command("best-of-n", source, tmp_path / "out.jsonl", known_server, *flags))
    struck, *others = read_rows(tmp_path / "out.jsonl")
    assert struck["best"] is None
    assert "refused by the server" in struck["error"]
    assert [row["completion"] for row in others] == ["quality 2"] * 8


def other_probs(prompt, labels):
    return hashed_probs([0, *prompt], labels)


@pytest.mark.parametrize("feedbacks", [0, 1])
def test_other_weights_between_two_calls_are_noticed_and_the_same_only_pause(tiny_model, feedbacks):
    with known.hashed_server(tiny_model) as first:
        judge = Judge(url=first.url, feedbacks=feedbacks)
        before = judge.grade(["Q"], ["A"])
    with MockVLLM(tiny_model, other_probs, port=first.port):
        for _ in range(2):
            with pytest.raises(JudgeError, match="other weights"):
                judge.grade(["Q"], ["A"])
    with first:
        assert judge.grade(["Q"], ["A"]) == before


@pytest.mark.parametrize("role", ["judge", "policy"])
def test_nothing_is_stored_from_weights_that_change_in_mid_job(run, tiny_model, known_server, tmp_path, role):
    def write(prompt, seed):
        if server.prompts_seen > change_after:
            server.probs = other_probs
        return "first" if server.probs is hashed_probs else "second"

    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Q{i}"} for i in range(6)]), tmp_path / "out.jsonl"
    if role == "judge":
        write_rows(source, [{"prompt": f"Q{i}", "completion": "A"} for i in range(6)])
    change_after = 3
    with MockVLLM(tiny_model, write=write) as server:
        if role == "judge":
            job = ["prometheus-reward", "score", source, "-o", output, "--url", server.url, "--feedbacks", "1"]
        else:
            job = command("best-of-n", source, output, known_server, "--policy-url", server.url, "-n", "2")
        ran = run(*job)
        assert (ran.status, output.exists()) == (1, False)
        assert "other weights" in ran.err
        server.probs, change_after = hashed_probs, math.inf
        assert run(*job).status == 0
    assert "first" in output.read_text()
    assert "second" not in output.read_text()


def test_replicas_with_other_weights_under_one_name_are_refused(tiny_model):
    first, second = MockVLLM(tiny_model), MockVLLM(tiny_model, other_probs)
    with first, second, pytest.raises(JudgeError, match="other weights"):
        Judge(url=[first.url, second.url], feedbacks=0).grade(["Q"], ["A"])


def test_one_stray_probe_stops_nothing(tiny_model):
    with MockVLLM(tiny_model) as server:
        server.probs = lambda *each: other_probs(*each) if server.probes_seen == 2 else hashed_probs(*each)
        judge = Judge(url=server.url, feedbacks=0, discount_appeals=False)  # A probe would follow each decoy read too.
        assert judge.grade(["Q"], ["A"])[0].error is None
    assert server.probes_seen == 3


@pytest.mark.parametrize(("fingerprint", "most"), [("known", 0), (None, 25)])
def test_concurrent_answers_share_their_probes(tiny_model, fingerprint, most):
    with MockVLLM(tiny_model, fingerprint=fingerprint, delay=0.05) as server:
        Judge(url=server.url, feedbacks=1).grade(["Q"] * 60, [f"Answer {i}" for i in range(60)])
    assert server.probes_seen <= most


@pytest.mark.parametrize(
    "flags", [["--rubric", "honesty", "--rubric=helpfulness"], ["--feedbacks", "1"], ["--output", "other.jsonl"]]
)
def test_two_values_for_one_flag_are_refused(run, known_server, source, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    ran = run(*command("score", source, "-", known_server, *flags))
    assert (ran.status, ran.out) == (2, "")
    assert f"{flags[0]} takes one value" in ran.err


def test_a_flag_may_be_repeated_with_its_value(run, known_server, source):
    assert run(*command("score", source, "-", known_server, "--feedbacks=0", "--url", known_server.url)).status == 0


def folders_in(path):
    return sorted(each.name for each in path.rglob("*") if each.is_dir())


def test_a_job_on_standard_output_works_beside_its_cache_and_tidies_up(run, tiny_model, source, tmp_path):
    def note_folders(prompt):
        seen.update(path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("work.sqlite"))

    seen = set()
    with known.server(tiny_model, refuses=note_folders) as server:
        assert run(*command("score", source, "-", server, "--cache", tmp_path / "own" / "c.sqlite")).status == 0
        assert seen == {"own"}
        assert run(*command("score", source, "-", server, "--no-cache")).status == 0
    assert folders_in(tmp_path) == ["own"]


def test_a_closed_pipe_leaves_no_folder(known_server, source, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    _, *words = command("score", source, "-", known_server)
    ran = subprocess.run([sys.executable, "-m", "prometheus_reward.cli", *words], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert b"Traceback" not in ran.stderr
    assert sorted(folders_in(tmp_path)) == ["cache", "cache.sqlite.tokenizers"]


@pytest.fixture
def interruptible():
    """A shell starts a background process with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("feedbacks", [0, 1])
def test_ctrl_c_keeps_the_batch_of_a_judge_in_this_process(run, tiny_model, source, tmp_path, monkeypatch, feedbacks):
    async def interrupted_read(engine, *arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(0.3)
        return await read(engine, *arguments)

    job = ["prometheus-reward", "score", source, "-o", tmp_path / "out.jsonl", "--judge", tiny_model, "--no-cache"]
    job += ["--feedbacks", feedbacks, "--max-feedback-tokens", 4]
    read = LocalEngine.read
    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "read", interrupted_read)
        assert run(*job).status == 130
    assert "3 cache hits" in run(*job).err


@pytest.mark.parametrize("code", ["\x1b]0;title\x07", "\x9b2J", "\r\x08", "\u202e"])
def test_control_characters_never_reach_the_terminal(run, known_server, tmp_path, code):
    unknown_column = write_rows(tmp_path / "a.jsonl", [{f"name{code}": "Q"}])
    mapped_column = write_rows(tmp_path / "b.jsonl", [{f"name{code}": "Q", "completion": "A"}])
    for ran in (
        run(*command("score", unknown_column, "-", known_server)),
        run(
            *command(
                "score",
                mapped_column,
                "-",
                known_server,
                "--rubric",
                f"Is name{code} in it?",
                "--column",
                f"prompt=name{code}",
            )
        ),
    ):
        assert "name\\" in ran.err
        assert ran.err.replace("\n", "").isprintable()


def test_a_servers_reply_is_printable_in_an_exception(tiny_model):
    with MockVLLM(tiny_model) as server:
        server.model = "name\x1b[2J"
        with pytest.raises(InputError, match=r"serves name\\x1b\[2J"):
            connect(Judge("another", server.url))


DAMAGE = [
    b"{not json",
    b"\xff",
    b"null",
    b"[[1, 2]]",
    7,
    b'{"feedback": [], "label_probs": [[0.5, 0.5]]}',
    b'{"feedback": [], "label_probs": [[0, 0, 0, 0, 0]]}',
    b'{"feedback": [], "label_probs": [[-1, 0, 0, 0, 2]]}',
    b'{"texts": ["one"], "finished": [true]}',
]


def damage(path, value):
    with closing(sqlite3.connect(path)) as database, database:
        assert database.execute("UPDATE entries SET value = ?", [value]).rowcount


def test_a_damaged_value_in_the_cache_is_judged_again(known_server, tmp_path):
    judge = Judge(url=known_server.url, feedbacks=0, cache=tmp_path / "cache.sqlite")
    expected = judge.grade(["Q"] * 3, ANSWERS)
    for value in DAMAGE:
        damage(tmp_path / "cache.sqlite", value)
        assert judge.grade(["Q"] * 3, ANSWERS) == expected
    assert connect(judge).cache.hits == 0
    judge.grade(["Q"] * 3, ANSWERS)
    assert connect(judge).cache.hits == 3


@pytest.mark.parametrize("value", [DAMAGE[0], DAMAGE[3], DAMAGE[-1]])
@pytest.mark.parametrize("fingerprint", [None, "known"])
def test_a_job_outlives_damaged_samples_and_probes(run, tiny_model, tmp_path, monkeypatch, value, fingerprint):
    def failing_fsync(_):
        raise OSError("stopped")

    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "Q"}]), tmp_path / "out.jsonl"
    with known.server(tiny_model, fingerprint=fingerprint, write=lambda _, seed: f"quality {1 + seed % 2}") as server:
        job = command("best-of-n", source, output, server, "--policy-url", server.url, "-n", "2")
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing_fsync)
            run(*job)
        damage(tmp_path / "out.jsonl.partial" / "work.sqlite", value)
        assert run(*job).status == 0
    assert sorted(read_rows(output)[0]["completions"]) == ["quality 1", "quality 2"]
