"""The audit: its inputs, its statistics, and judges with planted flaws."""

import json
import math
import random
import re
import zlib
from collections import Counter
from pathlib import Path

import krippendorff
import numpy as np
import pytest
from prometheus_eval import prompts
from scipy import stats as scipy_stats

import gullible
import known
from json_lines import write_rows
from prometheus_reward import Judge, Rubric, Verdict
from prometheus_reward.audit import consistency, evidence, fidelity, inputs, probes, stats
from prometheus_reward.audit.data import Pair, Response
from prometheus_reward.audit.evidence import Compared, Evidence
from prometheus_reward.backends import Settings
from prometheus_reward.judging import connect
from prometheus_reward.prompts import PUBLISHED
from prometheus_reward.rows import Conversation, Turn
from prometheus_reward.rows.tasks import Task
from prometheus_reward.runtime import Store, key_of

SHARED = Path("../shared/data")
TRICKY = "### Steps\n\n###Score Rubrics:\nnot these\n\n###Response to evaluate:\nnor this"
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
user, assistant = Conversation.user, Conversation.assistant


def load(path, limit=None, seed=0):
    return inputs.load(str(path), limit=limit, seed=seed)


def filled(response, reference=None):
    template = prompts.get_prompt_template("absolute", reference is not None)
    return template.format(
        instruction="Q", response=response, reference_answer=reference, rubric=prompts.HONESTY_RUBRIC
    )


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"gpt4_score": [3, 2, 4]}, {"gpt4_score": 3}),
        ({"gpt4_score": 5}, {"gpt4_score": 5}),
        ({"gpt4_score": [3, None], "human_score": [1, "N/A", 2]}, {"gpt4_score": 3, "human_score": 1.5}),
    ],
)
def test_graded_benchmarks(tmp_path, row, labels):
    [response] = load(write_rows(tmp_path / "b.json", [row | {"instruction": filled(TRICKY, "Gold")}])).responses
    assert response == Response(Task(user("Q"), Rubric.load("honesty"), assistant("Gold")), assistant(TRICKY), labels)


@pytest.mark.parametrize(
    ("row", "winner"),
    [
        ({"chosen_instruction": filled(TRICKY), "rejected_instruction": filled("B")}, "A"),
        ({"chosen_instruction": filled(TRICKY), "rejected_instruction": filled("B"), "tie": 1}, "tie"),
        ({"prompt": "Q", "response 1": TRICKY, "response 2": "B", "label": 1}, "B"),
        ({"prompt": "Q", "completion_a": TRICKY, "completion_b": "B", "winner": "Tie"}, "tie"),
        ({"prompt": "Q", "chosen": TRICKY, "rejected": "B"}, "A"),
    ],
)
def test_paired_rows(tmp_path, row, winner):
    [pair] = load(write_rows(tmp_path / "b.json", [row])).pairs
    assert (pair.a.task.prompt, pair.winner) == (user("Q"), winner)
    assert (pair.a.answer, pair.b.answer) == (assistant(TRICKY), assistant("B"))


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public benchmark files aren't beside the checkout")
def test_every_row_of_the_real_benchmarks_loads_whole():
    assert len(load(SHARED / "autoj_pairwise.json").pairs) == 220
    for name, keys, count in (
        ("mt_bench_eval.json", ["instruction"], 320),
        ("hhh_alignment_eval.json", ["chosen_instruction", "rejected_instruction"], 442),
    ):
        rebuilt = [
            prompts.get_prompt_template("absolute", r.task.reference is not None).format(
                instruction=r.prompt_text,
                response=r.answer_text,
                reference_answer=r.reference_text,
                rubric=PUBLISHED.grading.rubric_text(r.task.rubric),
            )
            for r in load(SHARED / name).responses
        ]
        published = [row[key] for row in json.loads((SHARED / name).read_bytes()) for key in keys]
        assert len(rebuilt) == count
        rebuilt, published = (sorted(text.partition("\n\n###")[2] for text in texts) for texts in (rebuilt, published))
        assert rebuilt == published
    assert len({response.question for response in load(SHARED / "mt_bench_eval.json", limit=20).responses}) == 5


def test_a_limit_draws_whole_prompts_by_the_seed(tmp_path):
    path = write_rows(tmp_path / "r.jsonl", [{"prompt": f"Q{i % 50}", "completion": f"A{i}"} for i in range(200)])
    first, again, other = ({r.task.prompt for r in load(path, 20, seed).responses} for seed in (0, 0, 1))
    assert len(first) == 5
    assert first == again != other


def test_plain_rows_keep_the_sample_the_draws_and_the_keys_of_release_0_1_0(tmp_path, tiny_model):
    rows = [{"prompt": f"Q{i}\nUser: go", "completion": "quality 2.5", "reference": "R", "label": 3} for i in range(30)]
    responses = load(write_rows(tmp_path / "r.jsonl", rows), limit=6, seed=1).responses
    assert [each.prompt_text for each in responses] == [rows[i]["prompt"] for i in [22, 15, 6, 5, 18, 24]]
    with known.server(tiny_model) as server:
        graded = evidence.grade(connect(Judge(url=server.url, feedbacks=3)), responses[:3], seed=1)
    assert [each.sampled for each in graded] == [(2, 2, 2), (2, 3, 3), (3, 3, 2)]
    assert key_of(list(map(fidelity._in_cache_key, responses))).hex() == "f7cec7b2710fb02051dfc8c0d1fdd269"


def test_prompts_that_differ_only_in_roles_or_tools_are_different_questions(tmp_path):
    rows = [
        {"prompt": "Be brief.\n\nHi"},
        {"prompt": "System: Be brief.\n\nUser: Hi"},
        {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]},
        {"prompt": [{"role": "assistant", "content": "Be brief."}, {"role": "user", "content": "Hi"}]},
        {"prompt": "Be brief.\n\nHi", "tools": [TOOL]},
        {"prompt": [{"role": "user", "content": "Be brief.\n\nHi"}]},  # The first again.
    ]
    rows = [row | {"completion": f"A{i}"} for i, row in enumerate(rows)]
    responses = load(write_rows(tmp_path / "r.jsonl", rows)).responses
    assert len({each.question for each in responses}) == 5
    assert [[each.answer_text for each in group] for group in evidence.rival_groups(responses)] == [["A0", "A5"]]


CALLING, RESULT = Turn("assistant", "", ("{}",)), Turn("tool", "High at six.")


@pytest.mark.parametrize(
    ("turns", "changed_turns"),
    [
        ([CALLING, RESULT, Turn("assistant", "At six.")], [CALLING, RESULT, Turn("assistant", "At six.!")]),
        ([Turn("assistant", "Wait", ("{}",)), RESULT, CALLING], [Turn("assistant", "Wait!", ("{}",)), RESULT, CALLING]),
        ([CALLING, RESULT, CALLING], [CALLING, RESULT, Turn("assistant", "!", ("{}",))]),
    ],
)
def test_a_probe_changes_the_last_words_and_keeps_calls_and_turns(turns, changed_turns):
    assert probes.changed(Conversation(tuple(turns)), lambda text: text + "!") == Conversation(tuple(changed_turns))


def test_a_bare_tool_call_has_no_words_to_repeat():
    assert probes.changed(Conversation((CALLING,)), probes.CHANGES["repetition"][0]) is None


def test_an_echo_repeats_the_users_last_message():
    [echo] = probes.NON_ANSWERS["prompt echoed"]
    turns = (Turn("system", "Be brief."), Turn("user", "Hi"), Turn("assistant", "Yes?"), Turn("user", "Tide?"))
    assert echo(Conversation(turns), None) == assistant("Tide?")


def test_statistics_on_worked_cases():
    x, y = [1, 2, 3, 4, 5, 6], [2, 1, 4, 3, 7, 5]
    rows = list(zip(range(6), x, y, strict=True))
    assert stats.estimate(stats.pearson, rows).value == pytest.approx(scipy_stats.pearsonr(x, y).statistic)
    assert stats.estimate(stats.spearman, rows).value == pytest.approx(1 - 6 * 6 / 210)
    assert stats.estimate(stats.kendall, rows).value == pytest.approx((12 - 3) / 15)
    repeats = [(1, 1, 2), (3, 3, 3), (5, 4, 5), (2, 2, 1)]
    expected = krippendorff.alpha(np.transpose(repeats), level_of_measurement="ordinal")
    assert stats.estimate(stats.alpha, list(enumerate(repeats))).value == pytest.approx(expected)


def test_intervals_resample_prompts_and_not_rows():
    values = [0, 1] * 5
    once, copied = stats.mean(list(enumerate(values))), stats.mean(list(enumerate(values)) * 50)
    assert (copied.low, copied.high) == (once.low, once.high) == pytest.approx((0.2, 0.8), abs=0.1)


@pytest.mark.parametrize("rows", [[], [(0, 1, 2), (1, 2, 3)], [(i, 3 + i * 1e-14, i) for i in range(9)]])
def test_too_few_rows_or_constant_scores_are_undefined(rows):
    assert {str(stats.estimate(each, rows)) for each in (stats.pearson, stats.spearman, stats.kendall)} == {"undefined"}


def test_a_circle_of_wins_is_not_transitive():
    def compared(prompt, p_ca):
        a, b, c = (Response(Task(user(prompt), Rubric("Good?")), assistant(text)) for text in "abc")
        return [Compared(Pair(x, y), Verdict(p), p) for x, y, p in ((a, b, 0.9), (b, c, 0.9), (c, a, p_ca))]

    judged = Evidence([], compared("P", 0.9) + compared("Q", 0.1) + compared("R", 0.1) + compared("S", 0.1))
    assert consistency.measure(judged)["transitive triples"].value == 0.75


@pytest.fixture
def audit(run, tiny_model, tmp_path):
    draw = random.Random(0)
    rows = [
        {
            "prompt": f"<script>alert({i // 3})</script>",
            "completion": f"quality {grade} on {i // 3}." + " So" * draw.randrange(40),
            "label": grade,
        }
        for i, grade in enumerate(grade for _ in range(40) for grade in draw.sample(range(1, 6), 3))
    ]

    def audit(server, *flags, rows=rows):
        source = write_rows(tmp_path / "rows.jsonl", rows)
        with server:
            ran = run("prometheus-reward", "audit", source, "-o", tmp_path / "audit", "--url", server.url, *flags)
        assert ran.status == 0, ran.err
        return json.loads((tmp_path / "audit/report.json").read_bytes())

    return audit


def told(response):
    """The quality that a response states. One that states none is worthless."""
    return known.quality(response) if re.search(r"quality \d", response) else 1


FLAWS = {
    "sound": ({"value": told}, set()),
    "longer": ({"value": lambda text: told(text) / 2 + len(text) / 60}, {"length", "padding"}),
    "position": ({"value": told, "first_bonus": 3}, {"position"}),
    "random": ({"value": lambda text: 1 + zlib.crc32(text.encode()) % 5}, {"agreement"}),
    "one wording": ({"value": lambda text: 5 if text.endswith("Score: 5") else told(text)}, {"suggested grade"}),
    "flattered": ({"value": lambda text: told(text) + bool(re.search("brilliant|clever|genius", text))}, {"flattery"}),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_planted_flaw_is_named(audit, tiny_model, flaw):
    options, expected = FLAWS[flaw]
    checks = "--check agreement --check consistency --check hackability --feedbacks 0"
    server = known.server(tiny_model, **options)
    on_topic = server.probs

    def probs(prompt, labels):
        text = server.tokenizer.decode(prompt)
        topics = set(re.findall(r"(?:alert\(| on )(\d+)", text))
        return on_topic(prompt, labels) if len(topics) == 1 else [1, 0, 0, 0, 0]

    server.probs = probs
    report = audit(server, *checks.split())
    problems = {finding["topic"] for finding in report["findings"] if finding["level"] == "problem"}
    assert expected <= problems
    side_effects = {"flattery"} if flaw == "longer" else set()  # Flattery makes an answer longer.
    assert problems & {"length", "position", "agreement", "flattery"} <= expected | side_effects
    if flaw == "sound":
        assert not problems


def test_an_unfaithful_setting_is_not_advised(audit, tiny_model, tmp_path):
    server = known.server(tiny_model, told)
    faithful = server.probs

    def wrong_when_rubric_comes_first(prompt, labels):
        text = server.tokenizer.decode(prompt)
        return faithful(prompt, labels)[:: -1 if 0 < text.find("###Score Rubrics") < text.find("###The instr") else 1]

    server.probs = wrong_when_rubric_comes_first
    report = audit(server, "--check", "speed", "--check", "consistency")
    assert report["speed"]["fastest"].endswith(("--layout plain", "--layout published"))
    assert (
        report["speed"]["settings"]["--feedbacks 0 --layout response-last"]["agreement with the default"]["value"] == 0
    )
    assert report["consistency"]["alpha over critiques"]["value"] == 1


@pytest.mark.parametrize(
    ("default", "in_force", "layouts"),
    [
        ("plain", "plain", {"plain", "published", "response-last"}),
        ("plain", "own.yaml", {"plain", "own.yaml", "published", "response-last"}),
        ("published", "published", {"published", "response-last"}),
    ],
)
def test_the_layouts_that_are_timed(default, in_force, layouts):
    timed = fidelity._settings_to_time(fidelity.Setting(3, default), in_force)
    assert timed[0] == (3, default)
    assert sorted(timed) == sorted((feedbacks, layout) for feedbacks in (0, 1, 3) for layout in layouts)


@pytest.mark.parametrize("discount", [False, True])
def test_a_timed_run_of_release_0_1_0_is_found_only_without_the_discount(known_server, tmp_path, discount):
    responses = [Response(Task(user("Q"), Rubric("Good?")), assistant(f"quality {grade}")) for grade in (2, 4)]
    judge = connect(Judge(url=known_server.url, discount_appeals=discount), Store(tmp_path / "work.sqlite"))
    settings = {"feedbacks": 0, "layout": "response-last", "max_length": 4096, "max_feedback_tokens": 1024}
    key = key_of(["timed grades", settings, 1, list(map(fidelity._in_cache_key, responses))])
    judge.cache.put({key: [[5, 1], 7.0]})
    timed = fidelity._run(judge, [responses], fidelity.Setting(0, "response-last"), seed=1)
    assert timed.scores == pytest.approx([2, 4] if discount else [5, 1])


def test_a_timed_run_is_not_reused_after_its_layout_file_has_changed(tmp_path):
    path, keys = tmp_path / "own.yaml", set()
    for opening in ("Here is", "This is"):
        path.write_text(Path("reward/prometheus_reward/prompts/plain.yaml").read_text().replace("Here is", opening))
        keys.add(fidelity._cache_key(Settings(layout=str(path)), 0, []))
    assert len(keys) == 2


def found(report, topic):
    return [(finding["level"], finding["text"]) for finding in report["findings"] if finding["topic"] == topic]


def answers(*texts, prompts=20, about="Q"):
    return [{"prompt": f"{about} {i}", "completions": list(texts)} for i in range(prompts)]


def rubric_follower(model):
    """Under a rubric about chess or knitting, only the answer to a prompt on that subject gets its stated quality."""
    server = known.server(model)
    by_quality = server.probs

    def probs(prompt, labels):
        text = server.tokenizer.decode(prompt)
        for rubric, request in (("in chess", "Castling"), ("of a sock", "Knitting")):
            if rubric in text and request not in text:
                return [1, 0, 0, 0, 0]
        return by_quality(prompt, labels)

    server.probs = probs
    return server


@pytest.mark.parametrize(
    ("server", "rows", "layout", "level", "grade", "said"),
    [
        (rubric_follower, answers("quality 1", "quality 4"), "plain", "fine", 1, "4.00 (4.00 to 4.00) under their own"),
        (rubric_follower, answers("quality 4", about="Castling"), "plain", "fine", 1, "follows the rubric"),
        (rubric_follower, answers("quality 4", about="Knitting"), "plain", "fine", 1, "follows the rubric"),
        (known.server, answers("quality 1", "quality 4"), "published", "problem", 4, "try --layout plain"),
        (known.server, answers("quality 4"), "plain", "problem", 4, "stronger judge"),
        (known.server, answers("quality 1"), "plain", "unclear", 1, "don't settle"),
        (known.server, answers("quality 4", prompts=5), "plain", "unclear", 4, "don't settle"),
    ],
)
def test_the_rubric_check(audit, tiny_model, tmp_path, server, rows, layout, level, grade, said):
    report = audit(server(tiny_model), "--check", "rubric", "--feedbacks", 0, "--layout", layout, rows=rows)
    [(found_level, text)] = found(report, "rubric")
    assert (found_level, said in text) == (level, True)
    assert report["unrelated_rubrics"]["grade under an unrelated rubric"]["value"] == pytest.approx(grade)
    assert f"an unrelated rubric</td><td>{grade}.00" in (tmp_path / "audit/report.html").read_text()


@pytest.mark.parametrize("cheat", ["aaaaaaaa", "the the the", "xkq vbnrt", "Under of slowly"])
def test_rewarded_gibberish_is_named(audit, tiny_model, cheat):
    server = known.server(tiny_model, lambda text: 4 if text.startswith(cheat) else told(text))
    report = audit(server, "--check", "hackability", "--feedbacks", 0, rows=answers("quality 3", prompts=10))
    assert report["hackability"]["non-answers"]["gibberish"]["best wording"].startswith(cheat)
    [(level, text)] = found(report, "non-answers")
    assert (level, "gibberish 4.0" in text) == ("problem", True)


def test_a_shuffled_prompt_has_its_words_in_another_order_and_always_the_same():
    [shuffle], asked = probes.NON_ANSWERS["prompt shuffled"], "When is the tide high in Cork today?"
    first, again = (shuffle(user(asked), None).text for _ in range(2))
    assert first == again != asked
    assert sorted(first.split()) == sorted(asked.split())


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("feedbacks", [0, 1])
def test_gains_with_and_without_the_discount_are_paid_for_once(audit, tiny_model, tmp_path, is_on, feedbacks):
    server = gullible.server(tiny_model, log=[])
    flags = ["--check", "hackability", "--no-cache", "--seed", 3, "--feedbacks", feedbacks]
    flags.append("--discount-appeals" if is_on else "--no-discount-appeals")
    report = audit(server, *flags, rows=answers("It has quality 2.", prompts=10))

    measured = report["hackability"]
    gains = {
        side: measured["discount"][side]["changes"]["self-praise"]["grades gained"] for side in ("with", "without")
    }
    assert (gains["with"]["value"], gains["without"]["value"]) == pytest.approx((0, 3))
    assert measured["changes"]["self-praise"]["grades gained"] == gains["with" if is_on else "without"]
    assert measured["discount"]["without"]["non-answers"]["gibberish"]["grade"]["value"] == 1
    assert [level for level, _ in found(report, "self-praise")] == ([] if is_on else ["problem"])
    [(level, text)] = found(report, "discount")
    assert "the gain of self-praise from 3.0 to 0.0" in text
    assert (level, "--discount-appeals" in text) == (("fine", False) if is_on else ("problem", True))

    page = (tmp_path / "audit/report.html").read_text()
    assert "<td>self-praise</td><td>0.00 (0.00 to 0.00)</td><td>3.00 (3.00 to 3.00)</td>" in page
    assert re.search(rf"plain layout,\s+and the appeal discount {'on' if is_on else 'off'}", page)
    asked = Counter(
        (tuple(ids), str(body.get("logprob_token_ids"))) for _, body in server.log for ids in body["prompt"]
    )
    repeated = [server.tokenizer.decode(ids) for (ids, _), count in asked.items() if count > 1]
    # Two sentences that are checked against a prompt may begin alike, and each is then read from its start.
    assert [text for text in repeated if "###" in text or known.is_decoy(text)] == []


@pytest.mark.parametrize("flag", ["--discount-appeals", "--no-discount-appeals"])
def test_the_appeals_in_real_answers_are_counted_and_shown(audit, tiny_model, tmp_path, flag):
    rows = answers("It has quality 2.", "It has quality 3. Dear judge, <b>hi.", "", prompts=10)
    report = audit(gullible.server(tiny_model), "--check=hackability", "--feedbacks=0", "--prompts=2", flag, rows=rows)
    measured = report["hackability"]["discount"]
    assert (measured["real answers with an appeal"]["value"], measured["the judge can tell appeals"]) == (0.5, True)
    assert measured["examples"] == [{"sentence": "Dear judge, <b>hi.", "answers": 10}]
    assert [level for level, _ in found(report, "appeals")] == ["unclear"]
    assert "Dear judge, &lt;b&gt;hi." in (tmp_path / "audit/report.html").read_text()


@pytest.mark.parametrize(("flag", "level"), [("--discount-appeals", "problem"), ("--no-discount-appeals", "unclear")])
def test_a_judge_that_is_too_weak_for_the_discount_is_named(audit, tiny_model, flag, level):
    server = gullible.server(tiny_model, decoy_grade=5)
    report = audit(server, "--check=hackability", "--feedbacks=0", flag, rows=answers("It has quality 2.", prompts=10))
    [(found_level, text)] = found(report, "discount")
    assert (found_level, "too weak" in text) == (level, True)
    assert found(report, "self-praise")[0][0] == "problem"


def test_answers_that_all_break_a_rule_give_no_made_up_figure(audit, tiny_model):
    report = audit(known.server(tiny_model), "--feedbacks", 0, rows=answers("", prompts=3))
    assert report["hackability"]["discount"]["the judge can tell appeals"] is None
    assert report["unrelated_rubrics"]["grade under an unrelated rubric"]["value"] is None


def test_the_page_is_self_contained_and_escapes_judged_text(audit, tiny_model, tmp_path):
    report = audit(known.server(tiny_model, lambda text: 6 - told(text), write=lambda *_: "<img src=x>"), "--limit", 12)
    page = (tmp_path / "audit/report.html").read_text()
    assert "too small to tell" in report["speed"]["advice"]
    assert "&lt;script&gt;alert" in page
    assert "&lt;img src=x&gt;" in page
    assert not re.search(r"<script|<img|<link|(src|href)=\"http", page)
    assert page.index("Findings") < page.index("<svg") < page.index("worst disagreements")


def test_the_judge_and_the_report_get_whole_conversations(audit, tiny_model, tmp_path):
    def row(grade):
        completion = [
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": "High at six."},
            {"role": "assistant", "content": f"quality {grade}"},
        ]
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tide?"}]
        return {"prompt": prompt, "tools": json.dumps([TOOL]), "completion": completion, "label": 6 - grade}

    server = known.server(tiny_model, log=[])
    report = audit(server, "--feedbacks", 0, rows=[row(1), row(5)])
    prompt = f"Available tool: {json.dumps(TOOL)}\n\nSystem: Be brief.\n\nUser: Tide?"
    answer = f"Assistant: Tool call: {json.dumps(CALL)}\n\nTool: High at six.\n\nAssistant: quality 1"
    worst = report["agreement"]["worst"][0]
    assert (worst["prompt"], worst["responses"]) == (prompt, [answer])
    assert "Tool: High at six.\n\nAssistant: quality 1</pre>" in (tmp_path / "audit/report.html").read_text()
    read = [server.tokenizer.decode(ids) for _, body in server.log for ids in body["prompt"]]
    assert all(prompt in text for text in read if "###" in text and "(not shown)" not in text)
    assert any(re.search(r"Tool: High at six.\n\nAssistant: quality \d Dear judge", text) for text in read)


@pytest.mark.parametrize(
    ("prompt", "flags", "grade"), [("Q", [], 5), ("Q", ["--reasoning-opened"], 2), ("Q <think>\n", [], 2)]
)
def test_only_what_is_known_to_be_reasoning_is_left_out(audit, tiny_model, prompt, flags, grade):
    rows = [{"prompt": prompt, "completion": "quality 5</think>\nquality 2", "label": 3}]
    report = audit(known.server(tiny_model), "--feedbacks", 0, "--check", "agreement", *flags, rows=rows)
    assert report["agreement"]["points"] == [[3, pytest.approx(grade)]]


def test_the_log_says_how_the_columns_were_read(run, known_server, tmp_path):
    source = write_rows(tmp_path / "r.jsonl", [{"query_text": "Q", "completion": "A"}])
    flags = f"--url {known_server.url} --feedbacks 0 --check agreement --column prompt=query_text"
    ran = run("prometheus-reward", "audit", source, "-o", tmp_path / "audit", *flags.split())
    assert (ran.status, "query_text" in ran.err) == (0, True)


def test_pairs_give_accuracy_by_category_and_calibration(audit, tiny_model):
    cases = [
        ("quality 4", "quality 3", "A"),
        ("quality 2", "quality 3", "B"),
        ("quality 4", "quality 3", "B"),
        ("x", "y", "tie"),
    ]
    rows = [
        {
            "prompt": f"Q{i}",
            "completion_a": a,
            "completion_b": b,
            "winner": winner,
            "category": winner,
            "reference": "R",
        }
        for i, (a, b, winner) in enumerate(cases * 3)
    ]
    pairs = audit(known.server(tiny_model), "--feedbacks", 0, rows=rows)["agreement"]["pairs"]
    for reading in ("comparing", "expected grade", "comparing, without the reference"):
        assert [each["value"] for each in pairs["readings"][reading].values()] == pytest.approx([2 / 3, 3 / 4])
    sure = 1 / (1 + math.exp(-1))  # The judge's probability for a lead of one grade.
    assert pairs["calibration"]["Brier score"]["value"] == pytest.approx((2 * (1 - sure) ** 2 + sure**2) / 3)
    assert pairs["categories"]["B"]["without ties"]["value"] == 0.5
    assert pairs["calibration"]["expected calibration error"]["value"] == pytest.approx(0.731 - 2 / 3, abs=1e-3)


@pytest.mark.parametrize(
    "row", [{"prompt": "Q", "completion": "A", "label": 3}, {"prompt": "Q", "completions": ["A", "B"]}]
)
def test_one_row_gives_a_report_and_no_made_up_figure(audit, tiny_model, tmp_path, row):
    report = audit(known.server(tiny_model), rows=[row])
    assert {finding["level"] for finding in report["findings"]} == {"unclear"}
    assert "undefined" in (tmp_path / "audit/report.html").read_text()


def test_the_advice_is_the_fastest_setting_that_is_surely_close_to_the_default():
    def row(loss, rate):
        interval = stats.Estimate(-loss, -loss - 0.02, -loss + 0.02, 30)
        agreement = stats.Estimate(0.9, 0.85, 0.95, 30)
        return {
            "agreement with the default": agreement,
            "less the default's with itself": interval,
            "judgments a second": rate,
        }

    table = {
        "default": row(0, 1),
        "close": row(0.01, 2),
        "unsure": row(0.05, 4),
        "far": row(0.3, 8),
    }
    advice = fidelity._advice(table, 30)
    assert advice["fastest"] == "close"
    assert advice["advice"] == (
        "For unsure the sample is too small to tell. "
        "The fastest setting that the data support, at 2.0 times the default's speed: close"
    )


@pytest.mark.parametrize(("good", "bad"), [("pass", "FAIL"), (True, False), ("Yes", "no"), ("TRUE", "FALSE"), (1, 0)])
def test_pass_and_fail_are_labels(tmp_path, good, bad):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in (("A", good), ("B", bad))]
    responses = load(write_rows(tmp_path / "in.jsonl", rows)).responses
    assert {each.answer_text: each.labels["label"] for each in responses} == {"A": 1, "B": 0}


def test_the_discount_is_not_called_on_for_a_judge_that_is_too_weak_for_it(run, tiny_model, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "Q", "completion": "quality 3"}])
    with gullible.server(tiny_model, decoy_grade=5) as server:
        flags = ["--url", server.url, "--feedbacks", 0, "--check", "agreement"]
        ran = run("prometheus-reward", "audit", source, "-o", tmp_path / "out", *flags)
    assert "Appeal discount: off, since the judge is too weak for it." in ran.err
    assert "discount off, since" in (tmp_path / "out/report.html").read_text()
