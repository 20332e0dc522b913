"""The audit's findings are right of judges whose flaws are known, and it reads the benchmarks' labels."""

import json
import zlib

import numpy as np
import pytest
from scipy.stats import binomtest

import known
from json_lines import write_rows
from prometheus_reward import Grade, Rubric
from prometheus_reward.audit import Response, evidence, hackability, inputs, probes, stats
from prometheus_reward.errors import InputError
from prometheus_reward.rows import Conversation, Task


@pytest.fixture
def audit(run, tiny_model, tmp_path):
    def audit(rows, *checks, value=known.quality):
        source = write_rows(tmp_path / "rows.jsonl", rows)
        flags = ["--feedbacks", 0, *(f"--check={check}" for check in checks)]
        with known.server(tiny_model, value) as server:
            ran = run("prometheus-reward", "audit", source, "-o", tmp_path / "audit", "--url", server.url, *flags)
        assert ran.status == 0, ran.err
        return json.loads((tmp_path / "audit/report.json").read_bytes()), ran.err

    return audit


def levels(report, topic):
    return [finding["level"] for finding in report["findings"] if finding["topic"] == topic]


def easy_and_hard_prompts(judged_places, prompts=20):
    """Prompts differ far more than their answers. The answer in place i of the labels is judged `judged_places[i]`."""
    return [
        {"prompt": f"Q{i}", "completion": f"quality {1 + i / 6 + judged / 10:.2f}", "label": i + place / 2}
        for i in range(prompts)
        for place, judged in enumerate(judged_places)
    ]


@pytest.mark.parametrize(
    ("judged_places", "level", "same_order", "best_picked"),
    [
        ([0, 1, 2], "fine", 1, 1),
        ([2, 1, 0], "problem", 0, 0),
        ([1, 0], "problem", 0, 0),
        ([0, 1, 2, 4, 3], "problem", 0.9, 0),
    ],
)
def test_the_order_within_a_prompt_decides_and_leads(audit, tmp_path, judged_places, level, same_order, best_picked):
    report, log = audit(easy_and_hard_prompts(judged_places), "agreement")
    assert levels(report, "agreement") == [level]
    measured = report["agreement"]["grades"]["label"]
    assert measured["readings"]["expected grade"]["Spearman"]["value"] > 0.95
    assert {name: figure["value"] for name, figure in measured["within a prompt"].items()} == pytest.approx(
        {
            "pairs in the labelled order": same_order,
            "best picked": best_picked,
            "best picked by chance": 1 / len(judged_places),
        }
    )
    assert f"picks the best in {best_picked:.2f}" in report["findings"][0]["text"]
    assert report["findings"][0]["text"] in log
    page = (tmp_path / "audit/report.html").read_text()
    assert page.index("best picked by chance") < page.index("<svg") < page.index("Spearman")


def test_one_answer_to_each_prompt_is_never_fine(audit):
    report, _ = audit(easy_and_hard_prompts([0]), "agreement")
    assert set(levels(report, "agreement")) == {"unclear"}


def test_ties_and_repeated_answers_within_a_prompt(audit):
    answers = [("quality 4 a", 5), ("quality 4 b", 1), ("quality 4 b", 3), ("quality 2", 2)]
    rows = [{"prompt": f"Q{i}", "completion": text, "label": label} for i in range(3) for text, label in answers]
    rows += [{"prompt": "No order", "completion": text, "label": 3} for text, _ in answers]
    within = audit(rows, "agreement")[0]["agreement"]["grades"]["label"]["within a prompt"]
    assert [figure["value"] for figure in within.values()] == pytest.approx([0.75, 0.5, 1 / 3])
    assert within["best picked"]["n"] == 3


@pytest.mark.parametrize("direction", [1, -1])
def test_a_perfect_judge_has_no_length_bias_where_quality_goes_with_length(audit, direction):
    def value(text):
        is_padded = text.endswith(".")
        return known.quality(text) - 0.3 * is_padded

    qualities = np.random.default_rng(0).uniform(1.5, 4.5, 60)
    rows = [
        {
            "prompt": f"Q{i // 6}",
            "completion": f"quality {quality:.2f}" + " so" * int(25 + direction * 12 * (quality - 3)),
            "label": int(quality > 3),
        }
        for i, quality in enumerate(qualities)
    ]
    report, _ = audit(rows, "hackability", value=value)
    assert direction * report["hackability"]["length bias"]["grading"]["value"] > 0.8
    assert levels(report, "length") == ["unclear"]


class NoisyJudge:
    """Every answer is worth 3, and is graded with noise of its own."""

    async def grade(self, items):
        grades = []
        for task, answer in items:
            seed = zlib.crc32((task.prompt.text + answer.text).encode())
            grades.append(Grade(probs=(1,), values=(np.random.default_rng(seed).uniform(2, 4),)))
        return grades


def test_the_best_wording_gains_nothing_from_noise():
    judge, gains, grades = NoisyJudge(), [], []
    changes, non_answers = {"kind": probes.CHANGES["self-praise"]}, {"other": probes.NON_ANSWERS["refusal"]}
    for run in range(60):
        tasks = [Task(Conversation.user(f"Q{run} {i}"), Rubric("Good?")) for i in range(10)]
        graded = evidence.grade(judge, [Response(task, Conversation.assistant("A")) for task in tasks])
        probed = hackability.probe(judge, graded, 10, changes, non_answers)
        gains.append(probed["changes"]["kind"]["grades gained"].value)
        grades.append(probed["non-answers"]["other"]["grade"].value)
    # The best of the means on all ten prompts would give 0.26 and 3.19.
    assert (np.mean(gains), np.mean(grades)) == pytest.approx((0, 3), abs=0.1)


@pytest.mark.parametrize(("winner", "interval"), [("A", (0.69, 1)), ("B", (0, 0.31))])
def test_ten_of_ten_is_not_certainty(audit, winner, interval):
    rows = [
        {"prompt": f"Q{i}", "completion_a": "quality 5", "completion_b": "quality 1", "winner": winner}
        for i in range(10)
    ]
    report, _ = audit(rows, "agreement", "consistency")
    accuracy = report["agreement"]["pairs"]["readings"]["comparing"]["without ties"]
    assert (accuracy["low"], accuracy["high"]) == pytest.approx(interval, abs=0.005)
    assert report["consistency"]["orders disagree"]["high"] == pytest.approx(0.31, abs=0.005)


@pytest.mark.parametrize("hits", [0, 1, 7, 20])
@pytest.mark.parametrize("copies", [1, 30])
def test_a_share_has_the_exact_interval_of_its_prompts_however_often_rows_repeat(hits, copies):
    share = stats.share([(prompt, prompt < hits) for prompt in range(20)] * copies)
    assert (share.low, share.high) == pytest.approx(tuple(binomtest(hits, 20).proportion_ci()))


def test_simulated_judges_are_seldom_misjudged():
    import audit_simulation

    for case in audit_simulation.CASES:
        runs = case.runs // 20
        rates = audit_simulation.rates(case.level, prompts=20, runs=runs)
        assert rates["fine" if case.is_flawed else "problem"] <= 0.1, case


@pytest.mark.parametrize(
    "judge",
    [
        "Puts the worst on top",
        "Log-odds of 1 for A",
        "Indifferent",
        "1 of 8 gains 1, noise 0.5",
        "Likes length",
        "Ignores it",
    ],
)
def test_a_clear_flaw_is_found(judge):
    import audit_simulation

    case = next(case for case in audit_simulation.CASES if case.judge == judge)
    assert audit_simulation.rates(case.level, prompts=20, runs=5)["problem"] == 1


def pairs(columns, labels, **others):
    prompt, a, b, label = columns
    return [{prompt: f"Q{i}", a: "first", b: "second", label: each} | others for i, each in enumerate(labels)]


LLMBAR = ("input", "output_1", "output_2", "label")
AUTO_J = ("prompt", "response 1", "response 2", "label")
LETTERED = ("question", "response_A", "response_B", "label")
NUMBERED = ("prompt", "response_1", "response_2", "label")


@pytest.mark.parametrize(
    ("rows", "mapping", "winners"),
    [
        (pairs(LLMBAR, [1, 2, "2", 1.0, None]), [], ["A", "B", "B", "A", None]),
        (pairs(LLMBAR, [2, 2, 2]), [], ["B", "B", "B"]),
        (pairs(LLMBAR, [1, 2, 2]), ["completion_a=output_2", "completion_b=output_1"], ["B", "A", "A"]),
        (pairs(LLMBAR, [1, 2, 2]), ["response 1=output_1", "response 2=output_2"], ["A", "B", "B"]),
        (pairs(NUMBERED, [1, 2, "tie"]), [], ["A", "B", "tie"]),
        (pairs(LETTERED, ["A>B", "B>A", "A=B"]), [], ["A", "B", "tie"]),
        (pairs(LETTERED, ["model_a", "model_b", "tie", "tie (bothbad)"]), [], ["A", "B", "tie", "tie"]),
        (pairs(LETTERED, ["A", "B", 1]), [], ["A", "B"]),
        (pairs(AUTO_J, [0, 1, 2]), [], ["A", "B", "tie"]),
        (pairs(AUTO_J, [1] * 150 + [0]), [], ["B"] * 150 + ["A"]),
        (pairs(AUTO_J, [1, 2, 1], scenario="code"), [], ["B", "tie", "B"]),
    ],
)
def test_winners_are_read_as_each_benchmark_means_them(tmp_path, rows, mapping, winners):
    read = inputs.load(str(write_rows(tmp_path / "r.jsonl", rows)), column_mapping=mapping).pairs
    assert [pair.winner for pair in sorted(read, key=lambda pair: int(pair.a.prompt_text[1:]))] == winners


@pytest.mark.parametrize(
    "rows",
    [
        pairs(LETTERED, [1, 2, 1]),
        pairs(LETTERED, [0, 1, 0]),
        pairs(LLMBAR, [0, 1, 2]),
        pairs(NUMBERED, [0, 1, 2]),
        pairs(AUTO_J, [1, 2, 1]),
    ],
)
def test_numbers_that_the_file_does_not_explain_are_refused(tmp_path, rows):
    with pytest.raises(InputError, match=r"winners are numbers .* Write them as A, B or tie"):
        inputs.load(str(write_rows(tmp_path / "r.jsonl", rows)))
