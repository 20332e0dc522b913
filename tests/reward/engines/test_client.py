"""The vLLM client against servers that fail."""

import math
import pickle
import threading
import time
from collections import Counter

import pytest

import known
import tiny
from mock_vllm import FAULTS, MockVLLM, hashed_probs
from prometheus_reward import InputError, Judge, JudgeError, JudgeUnavailable
from prometheus_reward.judging import connect

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rows(count, group=4):
    """All rows differ. The answers repeat, so that a long job isn't mostly decoys."""
    return [f"Question {i // group}" for i in range(count)], [f"Answer {i % 200}" for i in range(count)]


@pytest.fixture(scope="module")
def clean(tiny_model):
    with MockVLLM(tiny_model) as server:
        yield lambda count, feedbacks=0: Judge(url=server.url, feedbacks=feedbacks).grade(*rows(count))


@pytest.mark.parametrize(("count", "feedbacks"), [(10_000, 0), (200, 2)])
def test_no_judgment_is_lost_doubled_or_wrong_at_20_percent_faults(tiny_model, clean, count, feedbacks):
    with MockVLLM(tiny_model, fault_rate=0.2) as server:
        grades = Judge(url=server.url, feedbacks=feedbacks, timeout=2).grade(*rows(count))
    assert grades == clean(count, feedbacks)
    assert all(grade.error is None for grade in grades)
    assert feedbacks or all(server.faults_made[fault] for fault in FAULTS)


@pytest.mark.parametrize("poison", ["nan", "crash"])
def test_one_bad_row_never_fails_its_neighbours(tiny_model, clean, poison):
    def probs(prompt, labels):
        if "Answer 2\n" not in server.tokenizer.decode(prompt):
            return hashed_probs(prompt, labels)
        return [math.nan] * 5 if poison == "nan" else 1 / 0

    with MockVLLM(tiny_model, probs) as server:
        grades = Judge(url=server.url, feedbacks=0).grade(*rows(4))
    assert grades[2].score is None
    assert grades[2].error.startswith("refused by the server")
    assert [grades[i] for i in (0, 1, 3)] == [clean(4)[i] for i in (0, 1, 3)]


@pytest.mark.parametrize("fault", ["reset", "hang", "503", "500", "missing_label"])
def test_a_lasting_outage_stops_the_job_and_invents_nothing(tiny_model, fault):
    with MockVLLM(tiny_model, faults=[fault]) as server:
        judge = Judge(url=server.url, feedbacks=0, timeout=0.5, deadline=1.5)
        connect(judge)
        server.fault_rate = 1
        with pytest.raises(JudgeUnavailable, match=r"No usable answer for 1\.5 s"):
            judge.grade(*rows(4))
        server.fault_rate = 0
        assert judge.grade(*rows(1))[0].error is None


def test_a_short_outage_only_pauses(tiny_model, clean):
    with MockVLLM(tiny_model) as server:
        judge = Judge(url=server.url, feedbacks=0)
        connect(judge)
    threading.Timer(1, server.__enter__).start()
    assert judge.grade(*rows(8)) == clean(8)
    server.__exit__()


def test_work_moves_off_a_failed_replica_and_back(tiny_model, clean):
    with MockVLLM(tiny_model) as first, MockVLLM(tiny_model, delay=0.05) as second:
        judge = Judge(url=[first.url, second.url], feedbacks=0)
        connect(judge)
        threading.Timer(0.2, second.__exit__).start()
        assert judge.grade(*rows(2000)) == clean(2000)
        second.prompts_seen = 0
        with second:
            for attempt in range(100):
                judge.grade([f"New {attempt} {i}" for i in range(16)], ["A"] * 16)
                if second.prompts_seen:
                    break
                time.sleep(0.1)
        assert second.prompts_seen


@pytest.mark.parametrize("feedbacks", [0, 1])
def test_a_group_stays_on_one_replica_and_load_is_even(tiny_model, feedbacks):
    with MockVLLM(tiny_model, ranks=2, log=[], delay=0.02) as a, MockVLLM(tiny_model, ranks=2, log=[], delay=0.02) as b:
        Judge(url=[a.url, b.url], feedbacks=feedbacks).grade(*rows(400))
    visits = [
        (text.partition("Question ")[2].split()[0], (server.url, rank))
        for server in (a, b)
        for rank, body in server.log
        for text in map(server.tokenizer.decode, body["prompt"])
        if known.is_judgment(text)
    ]
    assert len(set(visits)) == 100
    load = Counter(replica for _, replica in set(visits))
    assert len(load) == 4
    assert max(load.values()) <= 33


@pytest.mark.parametrize(
    ("server_options", "judge_options", "message"),
    [
        ({"version": "0.25.1"}, {}, "0.26 or later"),
        ({}, {"model": SMOL}, "not HuggingFaceTB"),
        ({}, {"tokenizer": SMOL}, "disagrees"),
        ({"key": "secret"}, {}, "PROMETHEUS_REWARD_API_KEY"),
    ],
)
def test_what_cannot_succeed_is_refused_on_connecting(tiny_model, server_options, judge_options, message):
    with MockVLLM(tiny_model, **server_options) as server, pytest.raises((InputError, JudgeError), match=message):
        connect(Judge(url=server.url, **judge_options))


def test_replicas_must_serve_one_model(tiny_model, tmp_path):
    for other in (MockVLLM(tiny.save(tmp_path)), MockVLLM(tiny_model, fingerprint="retrained")):
        with MockVLLM(tiny_model) as first, other, pytest.raises(JudgeError, match="one model on all replicas"):
            connect(Judge(url=[first.url, other.url]))


def test_a_server_that_comes_back_with_other_weights_stops_the_job(tiny_model):
    with MockVLLM(tiny_model, fingerprint="old") as server:
        judge = Judge(url=server.url, feedbacks=0)
        connect(judge)
        server.fingerprint = "new"
        with pytest.raises(JudgeError, match="weights-new"):
            judge.grade(*rows(1))


def test_the_key_comes_from_the_environment_and_is_kept_nowhere(tiny_model, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_REWARD_API_KEY", "s3cret")
    with MockVLLM(tiny_model, key="s3cret") as server:
        judge = Judge(url=f"{server.url}/v1/", feedbacks=0)
        assert judge.grade(*rows(1))[0].error is None
    assert b"s3cret" not in pickle.dumps(judge) + repr(judge).encode()
    with pytest.raises(InputError, match="credentials"):
        Judge(url="http://user:s3cret@127.0.0.1:1")
