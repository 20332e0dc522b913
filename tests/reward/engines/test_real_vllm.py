"""Against real vLLM servers, started by `serve`. Set PROMETHEUS_REWARD_VLLM to a `vllm` command."""

import json
import threading
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from transformers import TrainerCallback

import tiny
from json_lines import read_rows, write_rows
from prometheus_reward import Judge, JudgeReward
from prometheus_reward.backends import encoder_for
from prometheus_reward.engines import Request
from prometheus_reward.engines.tokenizer import as_tokens
from prometheus_reward.engines.vllm import replicas
from prometheus_reward.engines.vllm.server import ServedModel
from prometheus_reward.judging import connect
from prometheus_reward.prompts import Case
from prometheus_reward.rows import Conversation, tasks_of
from prometheus_reward.runtime import loop
from real_vllm import COMMAND, RealVLLM
from toy import logged, ppo

pytestmark = pytest.mark.skipif(not COMMAND, reason="NOT TESTED AGAINST REAL vLLM: PROMETHEUS_REWARD_VLLM is not set")
MODEL, KEY, BLOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", "test-key-0123", 32
FAST = {"feedbacks": 0, "layout": "response-last"}


@pytest.fixture(scope="module")
def servers():
    both = [RealVLLM(MODEL, KEY, "--block-size", str(BLOCK)).start() for _ in range(2)]
    try:
        yield [server.wait() for server in both]
    finally:
        for server in both:
            server.stop()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("PROMETHEUS_REWARD_API_KEY", KEY)


def groups(topic, count, size=4):
    prompts = [f"{topic} {i}: " + "tell me more about it, " * 12 for i in range(count) for _ in range(size)]
    return prompts, [f"Here is answer number {i}." for i in range(count * size)]


def test_no_route_but_health_answers_without_the_key(servers):
    with httpx.Client(base_url=servers[0].url, trust_env=False) as client:
        routes = client.get("/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()["paths"]
        assert {"/invocations", "/tokenize", "/v1/completions"} <= routes.keys()
        for route in {*routes, "/metrics"} - {"/health"}:
            assert (client.get(route).status_code, client.post(route, json={}).status_code) == (401, 401)
    family = [servers[0].process, *servers[0].process.children(recursive=True)]
    assert KEY not in servers[0].log.read_text() + str([process.cmdline() for process in family])


def test_the_engines_agree(servers):
    prompts, completions = groups("Engines", 2, 2)
    served, local = Judge(url=servers[0].url, feedbacks=0), Judge(MODEL, feedbacks=0)
    grades = [[grade.probs for grade in judge.grade(prompts, completions)] for judge in (served, local)]
    np.testing.assert_allclose(*grades, atol=1e-3)
    verdicts = [judge.compare(["Hi"], ["Hello!"], ["Go away."])[0].orders for judge in (served, local)]
    np.testing.assert_allclose(*verdicts, atol=1e-3)


def test_the_probe_takes_busy_servers_with_the_same_weights_for_the_same(servers, monkeypatch):
    monkeypatch.setattr(ServedModel, "fingerprint", None)  # As if they had been started by hand.
    monkeypatch.setattr(replicas, "_TRIES", 1)
    judge = Judge(url=[server.url for server in servers], max_feedback_tokens=4)
    assert [grade.error for grade in judge.grade(*groups("Probe", 2, 2))] == [None] * 4


def test_critiques_repeat(servers):
    judge = Judge(MODEL, servers[0].url, max_feedback_tokens=8)
    first, again = (judge.grade(["Hi"], ["Hello!"])[0] for _ in range(2))
    assert len(set(first.feedback)) == 3
    assert (again.feedback, again.score) == (first.feedback, pytest.approx(first.score, abs=1e-3))


def test_critiques_of_long_prompts_leave_the_server_alive(servers):
    prompts = [f"Long {i}: " + "tell me more, " * 250 for i in range(2)]
    grades = Judge(url=servers[0].url, max_feedback_tokens=2, deadline=5).grade(prompts, ["Fine."] * 2)
    assert [len(grade.feedback) for grade in grades] == [3, 3]


def test_a_prompt_that_vllm_refuses_fails_alone(servers):
    engine = connect(Judge(url=servers[0].url)).backend.engine
    lengths = (4, engine.context + 1)
    good, bad = loop.run(engine.read([Request(as_tokens([5] * length)) for length in lengths], [6, 7]))
    assert len(good) == 2
    assert "refused by the server" in bad.message


@pytest.mark.parametrize("replicas", [1, 2])
def test_prefix_reuse_is_near_the_best_that_the_blocks_allow(servers, replicas):
    used, rubric = servers[:replicas], f"Is this fit for {replicas} replicas?"
    # The server's counters can't leave the decoys out.
    judge = Judge(url=[server.url for server in used], discount_appeals=False, **FAST)
    prompts, completions = groups(f"Reuse {replicas}", 12)
    template, seen = encoder_for(judge.settings, connect(judge).backend.engine.tokenizer, "grading"), set()

    def reusable(prompts, completions):
        """The tokens that one perfect cache of whole blocks would spare."""
        tasks, spared = tasks_of(prompts, rubric, None), 0
        answers = map(Conversation.assistant, completions)
        for prompt in template.prompts([Case(task, (each,)) for task, each in zip(tasks, answers, strict=True)]):
            tokens = template.up_to_label(prompt.tokens)
            prefixes = {tokens[:end].tobytes() for end in range(BLOCK, len(tokens), BLOCK)}
            spared += BLOCK * len(prefixes & seen)
            seen.update(prefixes)
        return spared

    warm_up = groups("Warm up", 8, 1)
    judge.grade(*warm_up, rubric)
    _, best = reusable(*warm_up), reusable(prompts, completions)

    def totals(name):
        return np.array([server.metric(f"prefix_cache_{name}_total") for server in used])

    hits, queries = totals("hits"), totals("queries")
    judge.grade(prompts, completions, rubric)
    hits, queries = totals("hits") - hits, totals("queries") - queries
    print(f"{hits.sum():.0f} tokens reused of {best} possible; load {queries}")
    assert hits.sum() >= 0.9 * best
    assert queries.min() >= 0.7 * queries.mean()


@pytest.mark.parametrize("command", ["pairs", "best-of-n"])
def test_commands_with_a_served_policy(run, servers, tmp_path, monkeypatch, command):
    monkeypatch.setenv("PROMETHEUS_REWARD_POLICY_API_KEY", KEY)
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "Name a colour."}, {"prompt": "Say hello."}])
    flags = (
        f"--url {servers[0].url} --policy-url {servers[1].url} -n 3 --max-tokens 8 --feedbacks 0 --layout response-last"
    )
    if command == "pairs":
        flags += " --min-gap 0"
    run("prometheus-reward", command, source, "-o", tmp_path / "out.jsonl", *flags.split())
    rows = read_rows(tmp_path / "out.jsonl")
    prompts = ["Name a colour.", "Say hello."]
    as_sampled = [[{"role": "user", "content": prompt}] for prompt in prompts]
    assert [row["prompt"] for row in rows] == (as_sampled if command == "pairs" else prompts)

    def rewards(prompt, completions):
        grades = Judge(url=servers[0].url, **FAST).grade([prompt] * len(completions), completions)
        return [grade.reward for grade in grades]

    for row in rows:
        if command == "pairs":
            chosen, rejected = rewards(row["prompt"], [row["chosen"], row["rejected"]])
            assert row["reward_gap"] == pytest.approx(chosen - rejected, abs=5e-3)
        else:
            assert row["rewards"] == pytest.approx(rewards(row["prompt"], row["completions"]), abs=5e-3)
            assert row["completion"] == row["completions"][np.argmax(row["rewards"])]


def test_a_merged_judge_is_served_with_its_own_defaults(run, tmp_path):
    base, direct, pairwise = (tiny.save(tmp_path / str(seed), seed=seed) for seed in range(3))
    for expert in (direct, pairwise):
        (Path(expert) / "judge.json").write_text(json.dumps(FAST))
    run("prometheus-train", "merge", direct, pairwise, "--base", base, "-o", merged := tmp_path / "merged")
    with RealVLLM(str(merged), KEY) as server:
        [served] = Judge(url=server.url).grade(["Hi"], ["Hello"])
    assert served.feedback == []
    assert served.probs == pytest.approx(Judge(merged).grade(["Hi"], ["Hello"])[0].probs, abs=1e-3)


def test_killing_one_of_two_replicas_changes_nothing(servers):
    rows, judge = groups("Failover", 24), Judge(url=[server.url for server in servers], **FAST)
    connect(judge)
    idle = servers[1].metric("prefix_cache_queries_total")

    def kill_once_at_work():
        while servers[1].metric("prefix_cache_queries_total") == idle:
            time.sleep(0.05)
        servers[1].crash()

    threading.Thread(target=kill_once_at_work, daemon=True).start()
    grades = judge.grade(*rows)
    assert servers[1].process.poll() is not None
    expected = Judge(MODEL, **FAST).grade(*rows)
    np.testing.assert_allclose([g.probs for g in grades], [g.probs for g in expected], atol=1e-3)


def test_ppo_outlives_a_restart_of_its_only_replica(servers, tiny_model, tmp_path):
    class Restart(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                servers[0].crash()
                servers[0].start()

    trainer = ppo(tiny_model, tmp_path, JudgeReward(Judge(url=servers[0].url, **FAST)), max_steps=6)
    trainer.add_callback(Restart())
    assert trainer.train().global_step == 6
    assert logged(trainer, "judge/unjudged") == logged(trainer, "judge/failed/unreadable") == [0, 0, 0]
