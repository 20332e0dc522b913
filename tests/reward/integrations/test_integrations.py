"""The rewards for verl and OpenRLHF, against a mock judge. test_frameworks.py has the frameworks' own callers."""

import asyncio
import inspect
import json
import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import trl
from aiohttp.test_utils import TestClient, TestServer
from hypothesis import given
from hypothesis import strategies as st

import known
import literal
import tiny
from prometheus_reward import InputError, Judge, JudgeError, JudgeReward, Rubric
from prometheus_reward.engines import Tokenizer
from prometheus_reward.integrations import verl
from prometheus_reward.integrations.labels import with_label
from prometheus_reward.integrations.openrlhf import QueryReader, RewardServer
from prometheus_reward.integrations.openrlhf import reward_server as limits
from prometheus_reward.rewards import SampleReward, sample_reward
from prometheus_reward.rows import ColumnMap, task_of_row
from reward_server import reward_server

CHECKLIST = [{"criterion": "Says apple", "points": 3}, {"criterion": "Says pear", "points": 1}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "First?"},
    {"role": "assistant", "content": "One.\n\nTwo."},
    {"role": "user", "content": "And then?"},
]
TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))


@pytest.fixture(autouse=True)
def fresh_worker():
    verl._reward_for.cache_clear()


@pytest.fixture(scope="module")
def server(tiny_model):
    with literal.server(tiny_model) as server:
        yield server


@pytest.fixture(scope="module")
def reader(tiny_model):
    return QueryReader(Tokenizer(tiny_model))


def rendered(prompt):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def body(prompt, completion, label=""):
    return {"query": [f"{rendered(prompt)}{completion}<|im_end|>"], "prompts": [rendered(prompt)], "labels": [label]}


def by_verl(url, samples, **options):
    """Each sample's result or exception, from calls that overlap."""

    async def all_calls():
        calls = [
            verl.compute_score("any", completion, *label or [""], {"prompt": prompt}, url=url, feedbacks=0, **options)
            for prompt, completion, *label in samples
        ]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(all_calls())


def by_http(reward_server, requests):
    """Each request's status and JSON, from posts that overlap. A request is the keywords of a post."""

    async def all_posts():
        async with TestClient(TestServer(reward_server.application(), host="127.0.0.1")) as client:

            async def post(request):
                response = await client.post("/get_reward", **request)
                return response.status, await response.json()

            return await asyncio.gather(*map(post, requests))

    return asyncio.run(all_posts())


def served(url, reader, deadline=600, **options):
    return RewardServer(SampleReward(Judge(url=url, feedbacks=0, deadline=deadline)), reader, **options)


# Both


@pytest.mark.parametrize(
    ("label", "reference", "rubric"),
    [
        ("007", "007", "helpfulness"),
        (42, "42", "helpfulness"),
        (["a", "the b side"], '["a", "the b side"]', "helpfulness"),
        ("[1, 2]", "[1, 2]", "helpfulness"),
        ({"target": 3}, '{"target": 3}', "helpfulness"),
        ([{"name": "find", "arguments": {}}], '[{"name": "find", "arguments": {}}]', "helpfulness"),
        ([], None, "helpfulness"),
        ("[]", "[]", "helpfulness"),
        (json.dumps(CHECKLIST), None, CHECKLIST),
        (json.dumps([{"criteria": "Says apple", "weight": 3}]), None, CHECKLIST[:1]),
        ({"Rubric": "honesty", "reference": "R"}, "R", "honesty"),
    ],
)
def test_what_a_label_is(label, reference, rubric):
    def task(**options):
        return task_of_row(with_label({"prompt": "Q", "label": label}, "label", ColumnMap(), **options), None)

    assert (task().reference and task().reference.text, task().rubric) == (reference, Rubric.load(rubric))
    assert task(is_reference=False).reference is None or rubric == "honesty"


@pytest.mark.parametrize(
    "label",
    [
        [["apple", 30]],
        '[["apple", 30]]',
        [{"text": "apple"}],
        {"criteria": ["apple"]},
        [{"ask": "apple", "weight": 5}],
        str([{"criterion": "apple", "points": 5}]),
    ],
)
def test_a_label_that_may_be_a_checklist_or_an_answer_is_not_guessed(server, label):
    [refused] = by_verl(server.url, [("Q", "quality 4", label)])
    assert isinstance(refused, InputError) and "columns={reference:ground_truth}" in str(refused)
    server.log.clear()
    [scored] = by_verl(server.url, [("Q", "quality 4", label)], columns={"reference": "ground_truth"})
    assert scored["score"] == pytest.approx(0.75)
    assert "apple" in known.prompts(server)[0].partition("for reference:")[2]


def test_a_label_is_a_checklist_if_its_items_have_the_key_that_was_named(server):
    label = [{"ask": "Says apple", "weight": 3}, {"ask": "Says pear", "weight": 1}]
    [scored] = by_verl(server.url, [("Q", "apple", label)], columns={"criterion": "ask"})
    assert scored["score"] == pytest.approx(0.75)


def test_a_label_that_is_wanted_as_neither_is_not_asked_about(server):
    [scored] = by_verl(server.url, [("Q", "quality 4", [["apple", 30]])], rubric="honesty", use_reference=False)
    assert scored["score"] == pytest.approx(0.75)


def test_paths_lead_into_a_label_and_into_extra_info(server, reader):
    nested = {"grading": {"items": [["Says apple", 3], ["Says pear", 1]]}}
    for path in ("ground_truth.grading.items", "reward_model.ground_truth.grading.items", "extra_info.grading.items"):
        options = {"url": server.url, "feedbacks": 0, "columns": {"rubric": path}, "use_reference": False}
        label = nested if "ground_truth" in path else ""
        scored = asyncio.run(verl.compute_score("any", "apple", label, {"prompt": "Q", **nested}, **options))
        assert scored["score"] == pytest.approx(0.75)
    reward = SampleReward(Judge(url=server.url, feedbacks=0), columns=["rubric=label.grading.items"])
    [(_, reply)] = by_http(RewardServer(reward, reader), [{"json": body("Q", "apple", json.dumps(nested))}])
    assert reply["rewards"] == pytest.approx(0.75)


def test_waiting_samples_do_not_all_become_prompts_at_once(server, monkeypatch):
    monkeypatch.setattr(sample_reward, "_CHARACTERS_IN_PROGRESS", 100_000)
    checklist = [{"criterion": f"Says word{i}", "points": 1} for i in range(20)]
    server.log.clear()
    scores = by_verl(server.url, [("Q", f"word0 answer{i}", checklist) for i in range(12)])
    assert [each["score"] for each in scores] == pytest.approx([1 / 20] * 12)
    assert max(len(request["prompt"]) for request in known.requests(server)) == 2 * 20


def test_only_the_end_of_a_huge_prompt_is_tokenized(reader, monkeypatch):
    lengths, tokenize = [], reader._ids
    monkeypatch.setattr(reader, "_ids", lambda text: lengths.append(len(text)) or tokenize(text))
    prompt = rendered("word " * 1_400_000)
    assert reader.read(f"{prompt[-2000:]}Fine", prompt)[1].answer.text == "Fine"
    assert max(lengths) < 10_000


def test_with_a_fifth_of_the_judges_requests_failing_no_reward_is_wrong_or_lost(tiny_model, reader):
    samples = [(f"Question {i // 8}", f"Answer number {i}") for i in range(256)]
    with known.hashed_server(tiny_model, fingerprint="same") as sound:
        expected = JudgeReward(Judge(url=sound.url, feedbacks=0))(*zip(*samples, strict=True))
    assert len(set(expected)) > 250
    faults = [fault for fault in known.MockVLLM.faults if fault != "hang"]
    with known.hashed_server(tiny_model, fingerprint="same", fault_rate=0.2, faults=faults, log=[]) as faulty:
        assert [each["score"] for each in by_verl(faulty.url, samples)] == pytest.approx(expected)
        assert len(known.requests(faulty)) < 128  # Calls were batched.
        replies = by_http(served(faulty.url, reader), [{"json": body(*sample)} for sample in samples])
        assert [reply.get("rewards") for _, reply in replies] == pytest.approx(expected)
        assert faulty.faults_made.total() > 0


def test_a_prompt_stays_on_one_replica_whichever_worker_asks(tiny_model):
    with known.server(tiny_model, ranks=3, log=[]) as server:
        for worker in range(3):
            verl._reward_for.cache_clear()
            order = np.random.default_rng(worker).permutation(12)
            by_verl(server.url, [(f"Question-{i} {'so ' * 900}", f"By {worker}") for i in order])
    places = set()
    for rank, request in server.log:
        texts = [text for text in map(server.tokenizer.decode, request["prompt"]) if "Question-" in text]
        places |= {(text.partition("Question-")[2].split()[0], rank) for text in texts}
    assert len(places) == 12
    assert len({rank for _, rank in places}) > 1


def test_the_judges_trouble_is_never_a_number(tiny_model, reader):
    with known.server(tiny_model) as server:
        server.refuses = lambda prompt: 500 if "poison" in server.tokenizer.decode(prompt) else None
        bad, good = by_verl(server.url, [("Q", "poison"), ("Q", "quality 4")], deadline=5)
        assert isinstance(bad, JudgeError) and good["score"] == pytest.approx(0.75)

        reward_server = served(server.url, reader, deadline=0.3)
        assert by_http(reward_server, [{"json": body("Q", "A")}])[0][0] == 200
        server.fault_rate, server.faults = 1, ["503"]
        [(status, reply)] = by_http(reward_server, [{"json": body("Q", "B")}])
        assert (status, list(reply)) == (503, ["error"])
        server.fault_rate = 0
        assert by_http(served(server.url, reader), [{"json": body("Q", "B")}])[0][0] == 200


# verl


def test_verl_gets_the_same_keys_for_every_kind_of_row(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("prometheus_reward"), "propagate", True)  # A command turns that off.
    assert inspect.iscoroutinefunction(verl.compute_score)
    samples = [("Q", "apple quality 1", np.array(CHECKLIST)), ("Q", "", CHECKLIST), ("Q", "A", {"rubric": "honsty"})]
    good, failed, unjudged = by_verl(server.url, samples, rubrics={"own": 1, "honesty": 1}, failure_penalty=1)
    assert good == pytest.approx(
        {"score": 0.375, "failed": 0, "unjudged": 0, "with_appeals": 0, "rubric_own": 0.75, "rubric_honesty": 0}
    )
    assert good.keys() == failed.keys() == unjudged.keys()
    assert (failed["score"], failed["failed"], unjudged["score"], unjudged["unjudged"]) == (-1, 1, -1, 1)
    assert "Did you mean 'honesty'" in caplog.text


@pytest.mark.parametrize(
    ("extra_info", "options", "message"),
    [
        ({"question": "Q"}, {}, "no prompt"),
        (None, {}, "no prompt"),
        ({"prompt": "Q"}, {"url": None}, "needs the `url`"),
        ({"prompt": "Q"}, {"rubrik": "honesty"}, "unknown option 'rubrik'"),
        ({"prompt": "Q"}, {"method": "pairwise"}, "one sample at a time"),
        ({"prompt": "Q"}, {"criteria_dropout": 0.3}, "one sample at a time"),
        ({"prompt": "Q"}, {"length_penalty": 1}, "completion_ids"),
    ],
)
def test_verl_is_told_what_is_missing(server, extra_info, options, message):
    with pytest.raises(InputError, match=message):
        asyncio.run(verl.compute_score("any", "A", "", extra_info, **{"url": server.url} | options))


def test_extra_info_wins_over_ground_truth_and_can_hold_a_baseline(server):
    def score(ground_truth, extra_info, **options):
        call = verl.compute_score("any", "apple", ground_truth, extra_info, url=server.url, feedbacks=0, **options)
        return asyncio.run(call)["score"]

    assert score({"rubric": "honesty"}, {"prompt": np.array(CHAT), "checklist": CHECKLIST}) == pytest.approx(0.75)
    against = {"method": "pairwise", "baseline_column": "old"}
    assert score(CHECKLIST, {"prompt": "Q", "old": "pear"}, **against) == pytest.approx(1)


def test_a_large_rollouts_empty_samples_may_all_come_first(server):
    rollout = [("Q", "")] * 2300 + [("Q", "fine")] * 100  # 7% of 32,768, and then the first of the rest.
    assert not any(isinstance(each, Exception) for each in by_verl(server.url, rollout))


@pytest.mark.parametrize(("limit", "value"), [("_SECONDS_FOR_A_ROLLOUT", 0), ("_WINDOW", 1050)])
def test_a_run_in_which_most_samples_keep_failing_stops_for_good(server, monkeypatch, limit, value):
    monkeypatch.setattr(sample_reward, limit, value)
    assert any(isinstance(each, JudgeError) for each in by_verl(server.url, [("Q", "")] * 1100))
    [after] = by_verl(server.url, [("Q", "fine")])
    assert "The commonest cause: empty" in str(after)


def test_the_failure_rates_are_logged(server, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("prometheus_reward"), "propagate", True)
    by_verl(server.url, [("Q", ""), ("Q", "fine"), ("Q", "A", {"rubric": "honsty"})])
    monkeypatch.setattr(sample_reward, "_SECONDS_BETWEEN_LOGS", 0)
    by_verl(server.url, [("Q", "")])
    assert "Of the last 4 samples, 50.0% failed, 25.0% were unjudged" in caplog.text


# OpenRLHF


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_the_conversation_is_recovered_from_every_template_that_trl_ships(tiny_model, template):
    tokenizer = Tokenizer(tiny_model, str(template))
    tokenizer.pretrained.bos_token = "<|endoftext|>"
    reader = QueryReader(tokenizer)
    for chat in (CHAT[-1:], CHAT[1:], CHAT):
        try:
            prompt = tokenizer.chat(chat)
        except Exception:  # Some take no system message, or only lists of parts.
            continue
        if not all(message["content"] in prompt for message in chat):
            continue
        recovered, _ = reader.read(f"{prompt}Fine", prompt)
        # A template may add a system text of its own, or write the given one into a user's turn.
        given, found = ([each for each in side if each["role"] != "system"] for side in (chat, recovered))
        assert [each["role"] for each in found] == [each["role"] for each in given]
        for own, other in zip(given, found, strict=True):
            assert other["content"].removeprefix("Be brief.").strip() == own["content"]
        assert ("Be brief." in str(recovered)) == (chat == CHAT)


pieces = st.sampled_from(["<|im_end|>", "<|im_start|>", "user\n", "assistant\n", "\n", "Q", "é", rendered("Q")])


@given(st.lists(pieces, max_size=12).map("".join), st.integers(0, 60))
def test_a_completion_is_one_answer_whatever_it_holds_and_however_the_prompt_was_cut(reader, completion, cut):
    prompt = "".join(
        [*(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in CHAT), "<|im_start|>assistant\n"]
    )
    recovered, sampled = reader.read(prompt[cut:] + completion, prompt)
    assert recovered == CHAT
    [turn] = sampled.answer.turns
    assert (turn.role, turn.text) == ("assistant", completion.replace("<|im_end|>", "").replace("<|im_start|>", ""))


def test_reasoning_that_the_template_opens_is_hidden(tiny_model):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    prompt = f"{rendered('Q')}<think>\n"
    reader = QueryReader(Tokenizer(tiny_model, template))
    answers = [reader.read(prompt + each, prompt)[1].answer.text for each in ("Hm.</think>Yes.<|im_end|>", "Hm, so")]
    assert answers == ["Yes.", ""]


@pytest.mark.parametrize(
    "roles", ["user user", "system assistant user", "user assistant tool", "user user assistant user"]
)
def test_turns_in_any_order_are_recovered(tiny_model, reader, roles):
    chat = [{"role": role, "content": f"Text {i}"} for i, role in enumerate(roles.split())]
    prompt = Tokenizer(tiny_model).chat(chat)
    assert reader.read(f"{prompt}Fine", prompt)[0] == chat


@pytest.mark.parametrize(("start", "answer"), [("<think>\n\n</think>\n", "A</think>B"), ("Let me see.\n<think>", "B")])
def test_a_prompt_may_start_the_reply(reader, start, answer):
    prompt = rendered("Q") + start
    recovered, sampled = reader.read(f"{prompt}A</think>B", prompt)
    assert recovered == [{"role": "user", "content": "Q"}, {"role": "assistant", "content": start.strip()}]
    assert sampled.answer.text == answer


def test_a_plain_prompt_stays_plain(reader):
    assert reader.read("What is [INST]? A tag.", "What is [INST]?")[0] == "What is [INST]?"
    prompt, sampled = reader.read("User: Hi\nAssistant: Hello<|endoftext|>", "User: Hi\nAssistant:")
    assert (prompt, sampled.answer.text) == ("User: Hi\nAssistant:", " Hello")


def test_labels_and_several_samples_in_a_request(server, reader):
    bodies = [body("Q", "apple", CHECKLIST), body("Q", "", "Gold")]
    joined = {name: bodies[0][name] + bodies[1][name] for name in bodies[0]}
    (_, one), (_, both) = by_http(served(server.url, reader), [{"json": bodies[0]}, {"json": joined}])
    assert one["rewards"] == one["scores"] == pytest.approx(0.75)
    assert one["extra_logs"] == {"judge_failed": 0, "judge_unjudged": 0, "judge_with_appeals": 0}
    assert (both["rewards"], both["extra_logs"]["judge_failed"]) == (pytest.approx([0.75, 0]), [0, 1])


def test_bad_requests_get_a_status_and_no_reward(server, reader, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 2000)
    monkeypatch.setattr(limits, "MAX_WAITING_SAMPLES", 2)
    good, as_json = body("Q", "A"), {"Content-Type": "application/json"}
    llama = "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
    requests = {
        415: [{"data": json.dumps(good)}],
        413: [{"json": body("Q", "long " * 500)}],
        429: [{"json": {name: cells * 3 for name, cells in good.items()}}],
        422: [
            *({"data": data, "headers": as_json} for data in (b"{", b"\xff", b"[]", b"3", b"[" * 1500)),
            *({"json": good | change} for change in ({"labels": [1, 2]}, {"query": [None]}, {"prompts": "Q"})),
            {"json": good | {"query": ["Something else"]}},
            {"json": {"query": [f"{llama}A"], "prompts": [llama]}},
            {"json": {"query": ["\ud800A"], "prompts": ["\ud800"]}},
        ],
    }
    for expected, of_kind in requests.items():
        for request in of_kind:
            [(status, reply)] = by_http(served(server.url, reader), [request])
            assert (status, list(reply)) == (expected, ["error"]), request


def test_other_hosts_need_a_key(run, tiny_model):
    ran = run("prometheus-reward", "serve-rewards", "--policy", tiny_model, "--host", "0.0.0.0")
    assert ran.status == 2 and "PROMETHEUS_REWARD_API_KEY" in ran.err


def test_the_command_asks_for_its_key_and_finishes_its_requests_when_stopped(tiny_model, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_REWARD_API_KEY", "sesame")
    with (
        known.server(tiny_model, key="sesame") as judge,
        reward_server("--url", judge.url, "--feedbacks", 0, "--policy", tiny_model) as (address, process),
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(1) as thread,
    ):

        def post(completion, **how):
            return client.post("/get_reward", json=body("Q", completion), **how)

        refused = [post("A"), post("A", auth=("", "wrong")), post("A", headers={"Authorization": "Basic !"})]
        assert [each.status_code for each in refused] == [401] * 3
        assert post("A", headers={"Authorization": "Bearer sesame"}).status_code == 200

        judge.delay = 1
        waiting = thread.submit(post, "quality 4", auth=("", "sesame"))
        while not waiting.done() and not client.get("/health").json()["waiting"]:
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert waiting.result().json()["rewards"] == pytest.approx(0.75)
        assert process.wait(60) == 0
        assert "sesame" not in process.stderr.read()
