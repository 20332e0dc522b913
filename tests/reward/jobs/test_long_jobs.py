"""Finished work is never lost, never paid for twice, and never mistaken for another model's."""

import errno
import os
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import known
import tiny
from json_lines import read_rows, write_rows
from mock_vllm import MockVLLM
from prometheus_reward import Judge, JudgeError
from prometheus_reward.judging import connect
from prometheus_reward.runtime.cache import Cache, Store
from prometheus_reward.runtime.digests import key_of

COUNT = 4000
IN_FLIGHT = 7 * 128  # The most rows that a job holds at once with one replica: its batches, and the rows in each.
READS_PER_ROW = 3  # About: its grade, its one sentence on the decoy, and for some a check of that sentence.


@pytest.fixture
def source(tmp_path):
    rows = [{"prompt": f"Q{i // 4}", "completion": f"Answer {i}"} for i in range(COUNT)]
    return write_rows(tmp_path / "in.jsonl", rows)


def score(source, output, server, *flags):
    return ["score", str(source), "-o", str(output), "--url", server.url, "--feedbacks", "0", *flags]


def rows_judged_twice(server):
    """Counted in rows, since a row with an appeal takes more reads than one without."""
    repeated = [prompt for prompt, count in Counter(known.prompts_and_decoys(server)).items() if count > 1]
    # A sentence's likelihood is read token by token, so those reads of "Answer 12" and "Answer 123" are partly alike.
    repeated = [prompt for prompt in repeated if "###" in prompt]
    return len({number for prompt in repeated for number in re.findall(r"Answer (\d+)", prompt)})


@pytest.mark.parametrize("fingerprint", [None, "known"])
def test_a_killed_job_carries_on(run, tiny_model, source, tmp_path, fingerprint):
    output = tmp_path / "out.jsonl"
    with MockVLLM(tiny_model, fingerprint=fingerprint, delay=0.2, log=[]) as server:
        job = subprocess.Popen([sys.executable, "-m", "prometheus_reward.cli", *score(source, output, server)])
        while server.prompts_seen < READS_PER_ROW * COUNT / 2 and job.poll() is None:
            time.sleep(0.01)
        server.delay = 60  # So that the job can't finish before it is killed.
        assert "Another job" in run("prometheus-reward", *score(source, output, server)).err
        job.kill()
        job.wait()
        assert not output.exists()
        server.delay = 0
        assert run("prometheus-reward", *score(source, output, server)).status == 0
        assert rows_judged_twice(server) <= IN_FLIGHT
        run("prometheus-reward", *score(source, tmp_path / "whole.jsonl", server, "--no-cache"))
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("what_fills", ["store", "output"])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(run, tiny_model, source, tmp_path, monkeypatch, what_fills):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    output, limits = tmp_path / "out.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    with MockVLLM(tiny_model, log=[]) as server:
        with monkeypatch.context() as patch:
            if what_fills == "store":
                resource.setrlimit(resource.RLIMIT_FSIZE, (READS_PER_ROW * 400_000, limits[1]))
            else:
                patch.setattr(os, "fsync", no_space)
            try:
                ran = run("prometheus-reward", *score(source, output, server))
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (ran.status, output.exists()) == (1, False)
        assert "free some space" in ran.err
        assert ", 0 cache hits" not in run("prometheus-reward", *score(source, output, server)).err
        assert rows_judged_twice(server) <= (IN_FLIGHT if what_fills == "store" else 0)
    assert len(read_rows(output)) == COUNT


def test_only_the_same_job_may_write_an_output_again(run, known_server, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "Q", "completion": "A"}]), tmp_path / "out.jsonl"
    assert "is the input" in run("prometheus-reward", *score(source, source, known_server)).err
    assert [run("prometheus-reward", *score(source, output, known_server)).status for _ in range(2)] == [0, 0]
    assert run("prometheus-reward", *score(source, output, known_server, "--rubric", "honesty")).status == 2
    output.write_text("edited by hand")
    assert run("prometheus-reward", *score(source, output, known_server)).status == 2
    assert output.read_text() == "edited by hand"
    assert run("prometheus-reward", *score(source, output, known_server, "--overwrite")).status == 0


@pytest.mark.parametrize(("first", "second", "shared"), [("a", "a", True), ("a", "b", False), (None, None, False)])
def test_jobs_share_only_what_identified_weights_judged(tiny_model, tmp_path, first, second, shared):
    for fingerprint in (first, second):
        with known.server(tiny_model, fingerprint=fingerprint, log=[]) as server:
            Judge(url=server.url, feedbacks=0, cache=tmp_path / "cache.sqlite").grade(["Q", "Q"], ["fine", "garble"])
    assert len(known.prompts(server)) == (1 if shared else 2), "the error is never cached"
    assert (server.prompts_seen == 1) == shared, "the decoys are shared likewise"


def test_a_job_drops_its_work_when_unidentified_weights_change(tiny_model, tmp_path):
    store = Store(tmp_path / "job.sqlite")
    hits = []
    for skew in (0.1, 0.1, 0.02):
        with MockVLLM(tiny_model, lambda prompt, labels, skew=skew: [skew] * len(labels)) as server:
            hits.append(connect(Judge(url=server.url), store).cache)
    hits[0].put({b"key": 1})
    assert [cache.get([b"key"]) for cache in hits[1:]] == [{b"key": 1}, {}]


def test_a_model_retrained_under_the_same_path_is_judged_afresh(tmp_path):
    def score_and_hits(**settings):
        # Without the decoys, which two layouts may rightly share.
        settings |= {"feedbacks": 0, "discount_appeals": False}
        judge = Judge(tmp_path / "model", cache=tmp_path / "cache.sqlite", **settings)
        return judge.grade(["Q"], ["A"])[0].score, connect(judge).cache.hits

    tiny.save(tmp_path / "model", seed=0)
    old, _ = score_and_hits()
    assert score_and_hits() == (old, 1)
    assert score_and_hits(layout="response-last")[1] == score_and_hits(dtype="bfloat16")[1] == 0
    shutil.rmtree(tmp_path / "model")
    tiny.save(tmp_path / "model", seed=1)
    assert score_and_hits()[0] != old


def test_the_shared_cache_is_bounded_but_a_job_keeps_its_own(tmp_path):
    shared = Store(tmp_path / "shared.sqlite", max_bytes=200_000)
    keys = [key_of(i) for i in range(3000)]
    Cache(shared=shared).put({keys[0]: "from another job"})
    cache = Cache(job=Store(tmp_path / "job.sqlite"), shared=shared)
    assert cache.get(keys[:1])
    for key in keys[1:]:
        cache.put({key: "x" * 500})
    shared.close()
    assert shared.path.stat().st_size < 250_000
    assert len(Cache(job=Store(tmp_path / "job.sqlite")).get(keys)) == 3000


def fill(path, worker):
    store = Store(path)
    for i in range(300):
        store.put({key_of([worker, i]): i})


def test_several_processes_share_one_cache(tmp_path):
    with ProcessPoolExecutor(3, get_context("fork")) as pool:
        list(pool.map(fill, [tmp_path / "cache.sqlite"] * 3, range(3)))
    assert len(Store(tmp_path / "cache.sqlite").get([key_of([w, i]) for w in range(3) for i in range(300)])) == 900


def test_a_cache_from_a_later_release_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "cache.sqlite").execute("PRAGMA user_version = 2")
    with pytest.raises(JudgeError, match="newer"):
        Store(tmp_path / "cache.sqlite")
