"""`versus`, against a judge whose right answers are known."""

import json
import math
import random
import re
import weakref

import pytest
from scipy.stats import beta

import known
import tiny
import versus_simulation
from json_lines import read_rows, write_rows
from prometheus_reward import Grade, Verdict
from prometheus_reward.engines import Source
from prometheus_reward.errors import Failure
from prometheus_reward.judging import connect
from prometheus_reward.reports import stats
from prometheus_reward.rows import Conversation, task_of_row
from prometheus_reward.versus import (
    Matchup,
    Point,
    in_words,
    judge_matchups,
    report_of,
    section_of,
    win_rate_at_equal_length,
)

QUICK = ["--feedbacks", 0, "--no-discount-appeals"]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("prometheus_reward.versus.presentation._plots", lambda report: [])


@pytest.fixture
def versus(run, known_server, tmp_path, no_plots):
    """Compares two lists of rows, and gives the report, or with a `status` the message."""

    def versus(a, b, *flags, status=0, url=known_server.url):
        files = [write_rows(tmp_path / name, rows) for name, rows in (("a.jsonl", a), ("b.jsonl", b))]
        ran = run(
            "prometheus-reward", "versus", *files, "-o", tmp_path / "out", "--overwrite", "--url", url, *QUICK, *flags
        )
        assert ran.status == status, ran.err
        if status:
            return ran.err
        report = json.loads((tmp_path / "out/report.json").read_text())
        assert all(line in ran.err for line in report["summary"])
        return report

    return versus


def rows(qualities, **columns):
    return [{"prompt": f"Question {i}", "completion": f"quality {q}", **columns} for i, q in enumerate(qualities)]


def matchups(*answers):
    def answer(given):
        return Conversation.assistant(given) if isinstance(given, str) else given

    return [Matchup(task_of_row({"prompt": f"Q{i}"}, None), answer(a), answer(b)) for i, (a, b) in enumerate(answers)]


def test_the_figures_of_a_known_case(versus):
    a, b = rows([5] * 15 + [3] * 3 + [2] * 2), rows([3] * 20)
    for i, row in enumerate(a):
        row["category"] = "won" if i < 15 else "rest"
    report = versus(a, b[::-1])
    assert (report["version"], report["win_rate"], report["prompts"]) == (1, 0.825, 20)
    assert (report["wins"], report["ties"], report["losses"]) == (15, 3, 2)
    assert 0.5 < report["interval"][0] < 0.825 < report["interval"][1] < 1
    chances = 15 / (1 + math.exp(-2)) + 3 / 2 + 2 / (1 + math.exp(1))
    assert report["mean_probability"]["value"] == pytest.approx(chances / 20)
    assert [figure["value"] for figure in report["grades"].values()] == pytest.approx([4.4, 3, 1.4])
    assert {name: row["win_rate"]["value"] for name, row in report["categories"].items()} == {"won": 1, "rest": 0.3}
    assert [row["leader"] for row in report["categories"].values()] == [None, "a"]
    assert [len(report[key]) for key in ("clearest_wins", "clearest_losses")] == [5, 2]
    assert report["clearest_losses"][0]["a"]["answer"] == "quality 2"
    assert report["summary"][0] == "The judge prefers A, also at equal length."


def test_swapping_mirrors_every_figure_and_the_order_of_rows_changes_none(versus):
    rng = random.Random(0)

    def side(best):
        texts = lambda: f"quality {rng.randint(1, best)}" + " so" * rng.randrange(9)  # noqa: E731
        given = [{"prompt": f"Q{i}", "completion": texts()} for i in range(16) for _ in range(rng.randint(1, 3))]
        return [*given, {"prompt": "Q1", "completion": ""}, {"prompt": f"Q{best}", "completion": "garble"}]

    a, b = side(5), side(4)
    report, swapped = versus(a, b), versus(b, a)
    assert versus(rng.sample(a, len(a)), b[::-1]) == report

    def mirrored(figure, total):
        flipped = {"value": total - figure["value"], "low": total - figure["high"], "high": total - figure["low"]}
        return pytest.approx(figure | flipped, abs=1e-7)

    assert swapped["win_rate"] == pytest.approx(1 - report["win_rate"])
    assert swapped["interval"] == pytest.approx([1 - limit for limit in report["interval"][::-1]])
    assert swapped["at_equal_length"] == mirrored(report["at_equal_length"], 1)
    assert swapped["mean_probability"] == mirrored(report["mean_probability"], 1)
    assert swapped["grades"]["difference"] == mirrored(report["grades"]["difference"], 0)
    assert (swapped["wins"], swapped["failed"]["a"]) == (report["losses"], report["failed"]["b"])
    assert [row["a"] for row in swapped["clearest_wins"]] == [row["b"] for row in report["clearest_losses"]]


def test_a_prompt_counts_once_however_many_completions_it_has(versus):
    a = [
        {"prompt": "Many", "completions": ["quality 5"] * 9},
        {"prompt": "Two", "completions": ["quality 1", "quality 2"]},
    ]
    b = [{"prompt": "Many", "completion": "quality 3"}] + [{"prompt": "Two", "completion": "quality 3"}] * 3
    report = versus(a, b)
    assert (report["win_rate"], report["prompts"], report["matchups"]) == (0.5, 2, 9 + 6)
    assert report["grades"]["a"]["value"] == pytest.approx((5 + 1.5) / 2)
    assert report["summary"][0].startswith("Too few prompts")


def user(text):
    return {"role": "user", "content": text}


REPLY = {"role": "assistant", "content": "quality 2"}


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": [user("Caf\u00e9\nau lait?")], "completion": [REPLY]}, []),
        ({"messages": [user("Caf\u00e9\nau lait?"), REPLY]}, []),
        ({"instruction": " Cafe\u0301\r\nau lait?\n", "output": "<think>quality 5</think>quality 2"}, []),
        ({"q": "Caf\u00e9\nau lait?", "completion": "quality 2"}, ["--column-b", "prompt=q"]),
    ],
)
def test_files_of_different_shapes_match(versus, row, flags):
    report = versus([{"prompt": "Caf\u00e9\nau lait?", "completion": "quality 4"}], [row], *flags)
    assert (report["win_rate"], report["interval"]) == (1, pytest.approx([0.025, 1]))
    assert report["grades"]["b"]["value"] == pytest.approx(2)


def test_the_outputs_of_score_and_best_of_n(versus, run, known_server, tmp_path):
    def output_of(command, given):
        source = write_rows(tmp_path / f"{command}.jsonl", given)
        ran = run("prometheus-reward", command, source, "-o", "-", "--url", known_server.url, *QUICK)
        return list(map(json.loads, ran.out.splitlines()))

    candidates = [["quality 1", "quality 5"], ["", ""], ["quality 1", "quality 4"], ["quality 4"]]
    best = output_of("best-of-n", [{"prompt": f"Question {i}", "completions": c} for i, c in enumerate(candidates)])
    best[2] |= {"completion": None, "best": None, "rewards": None, "error": "the judge is down"}
    report = versus(best, output_of("score", rows([3] * 4)))
    assert (report["wins"], report["losses"], report["left_out"]["win_rate"]) == (2, 1, 1)


def test_what_only_one_file_has_is_counted_and_said(versus):
    report = versus([*rows([4, 4, 4]), {"prompt": "", "completion": "quality 1"}], rows([3] * 5)[1:])
    assert report["prompts"] == 2
    said = "\n".join(report["summary"])
    assert "only A has, left out: 1, such as 'Question 0'" in said and "only B has, left out: 2" in said
    assert "Rows of A that can't be read, left out: 1, first line 4" in said
    assert "no prompt in common" in versus(rows([4]), rows([3], system="Be brief."), status=2)


def test_a_rubric_or_reference_in_one_file_holds_for_both(versus, tiny_model):
    with known.server(tiny_model, log=[]) as server:
        versus(rows([4], rubric="Is it jolly?"), rows([3], reference="The model answer."), url=server.url)
    assert len(known.prompts(server)) == 4
    assert all("Is it jolly?" in text and "The model answer." in text for text in known.prompts(server))


def test_files_that_disagree_on_a_rubric(versus):
    a, b = rows([4] * 3, rubric="Is it jolly?"), rows([3] * 3, rubric="Is it sad?")
    assert "different rubrics" in versus(a, b, status=1)
    assert versus(a, b, "--rubric", "helpfulness")["wins"] == 3
    report = versus(a, [b[0], *rows([3] * 3)[1:]])
    assert (report["wins"], report["left_out"]["win_rate"]) == (2, 1)
    # Under several rubrics, a prompt's rows meet those with the same one.
    report = versus(a + rows([1] * 3, rubric="Is it sad?"), b + rows([2] * 3, rubric="Is it jolly?"))
    assert (report["prompts"], report["wins"], report["losses"]) == (3, 3, 3)


def test_the_split_by_rubric_and_tag_counts_failures_as_the_lowest(versus):
    checklist = [{"criterion": "Is kind", "points": 2, "tags": ["tone"]}, {"criterion": "Is right", "points": 1}]
    a = rows([2] * 12, checklist=checklist)
    a[0]["completion"], a[1]["completion"] = "", None
    report = versus(a, rows([1] * 12), "--rubrics", '{"own": 1, "helpfulness": 1}')
    assert set(report["rubrics"]) == {"own", "helpfulness"} and set(report["tags"]) == {"tone"}
    assert report["rubrics"]["helpfulness"]["a"]["value"] == pytest.approx((10 * 2 + 2) / 12)
    assert report["tags"]["tone"]["difference"]["value"] == pytest.approx(10 / 12)
    assert "In these tags, A is clearly ahead: tone." in report["summary"]
    assert "Share of the points by tag" in section_of(report)


@pytest.mark.parametrize("failed", ["", "[RESULT] 5", "garble", Failure("bad completion")])
def test_in_training_failing_loses_and_gets_the_lowest_grade(judge, failed):
    pairs = matchups((failed, "quality 2"), ("quality 2", failed), (failed, failed))
    lost, won, tied = judge_matchups(connect(judge), pairs, in_training=True)
    assert (lost.points, won.points, tied.points) == (0, 1, 0.5)
    assert lost.scores == pytest.approx((1, 2))


@pytest.mark.parametrize("unreadable", ["quality 5 " + "long " * 5000, "garble", [{"type": "image"}]], ids=range(3))
def test_an_answer_that_the_judge_cannot_read_is_left_out_and_every_row_is_written(versus, tmp_path, unreadable):
    a, b = rows([5] * 50), rows([3] * 50)
    for row in a[:20]:
        row["completion"] = unreadable
    report = versus(a, b)
    assert (report["win_rate"], report["left_out"]) == (1, {"win_rate": 20, "grades": 20})
    assert report["grades"]["difference"]["value"] == pytest.approx(2)
    assert "Answers of A that the judge can't read, whose matchups are left out: 20." in report["summary"]

    written = {row["prompt"]: row for row in read_rows(tmp_path / "out/matchups.jsonl")}
    left_out, won = written["Question 0"], written["Question 49"]
    assert (len(written), left_out["winner"], left_out["score_a"], bool(left_out["error"])) == (50, None, None, True)
    assert (won["completion_a"], won["completion_b"], won["winner"]) == ("quality 5", "quality 3", "A")
    assert (won["score_a"], won["score_b"]) == pytest.approx((5, 3))


def test_failing_is_not_excused_as_being_short(judge):
    answers = [("quality 3" + " so" * (i % 3), "quality 3 ok") for i in range(20)] + [("", "quality 3")] * 20
    report = report_of(judge_matchups(connect(judge), matchups(*answers)))
    assert report["win_rate"] == report["at_equal_length"]["value"] == 0.25


def test_trouble_with_the_judge_or_an_engine_is_charged_to_nobody(versus, judge, tiny_model):
    with known.server(tiny_model) as server:
        server.refuses = lambda prompt: 400 if "quality 1" in server.tokenizer.decode(prompt) else None
        report = versus(rows([4, 4, 1]), rows([3, 3, 5]), url=server.url)
    assert (report["win_rate"], report["left_out"]) == (1, {"win_rate": 1, "grades": 1})
    assert report["grades"]["b"]["value"] == pytest.approx(3)
    [outcome] = judge_matchups(connect(judge), matchups((Failure("down", blame="judge"), "quality 2")))
    assert outcome.points is outcome.scores is None


def test_a_pair_that_cannot_be_read_is_left_out_but_loses_in_training():
    class Confused:
        async def grade(self, rows):
            return [Grade((1,), values=(3,)) for _ in rows]

        async def compare(self, rows):
            return [Verdict(error="no verdict", blame="completion") for _ in rows]

    pair = matchups(("one", "other"))
    assert [judge_matchups(Confused(), pair, in_training=each)[0].points for each in (False, True)] == [None, 0]


def test_a_job_in_which_most_fail_stops_without_a_report(versus, tmp_path):
    assert "2 of the 3 matchups have an error" in versus(rows(["garble", "garble", 4]), rows([3] * 3), status=1)
    assert not (tmp_path / "out/report.json").exists()


def test_a_win_by_length_alone_is_named(tiny_model, versus):
    rng = random.Random(1)
    a, b = ([{"prompt": f"Q{i}", "completion": "so " * rng.randint(least, 30)} for i in range(60)] for least in (15, 1))
    with known.server(tiny_model, value=lambda response: 1 + len(response) / 24) as server:
        report = versus(a, b, url=server.url)
        assert report["summary"][0] == "The judge prefers A, but at equal length there is no clear winner."
        report = versus(a[:12], [row | {"completion": "so"} for row in b[:12]], url=server.url)
    assert report["at_equal_length"]["value"] is None
    assert "lengths overlap too little" in report["summary"][0]


def test_a_soft_judges_narrow_leads_are_wins_and_are_named_as_such(judge):
    report = report_of(judge_matchups(connect(judge), matchups(*[("quality 3.1", "quality 3.0")] * 12)), ("new", "old"))
    assert (report["win_rate"], report["narrow"]) == (1, 12)
    assert report["mean_probability"]["value"] == pytest.approx(0.525, abs=1e-3)
    assert in_words(report)[0] == "The judge slightly prefers new, also at equal length."


def test_answers_that_meet_the_same_criteria_tie(versus):
    report = versus(rows([1.99], checklist=["Is kind"]), rows([1.98], checklist=["Is kind"]))
    assert report["ties"] == 1 and report["mean_probability"]["value"] > 0.51


def test_the_page_is_self_contained_and_users_text_stays_text(run, known_server, tmp_path):
    mark = "<script>$\\x$ {{ 7*7 }}"
    a = write_rows(tmp_path / "<i>.jsonl", [{"prompt": mark, "completion": f"quality 5 {mark}", "category": mark}])
    b = write_rows(tmp_path / "b.jsonl", [{"prompt": each, "completion": "quality 1"} for each in (mark, f"{mark}2")])
    assert (
        run("prometheus-reward", "versus", a, b, "-o", tmp_path / "out", "--url", known_server.url, *QUICK).status == 0
    )
    page = (tmp_path / "out/report.html").read_text()
    assert "<svg" in page and "&lt;script&gt;$\\x$ {{ 7*7 }}" in page
    assert not re.search(r"<script|<i>|<link|<img|src=", page)


def test_it_resumes_and_keeps_out_of_another_jobs_report(run, tiny_model, tmp_path, no_plots):
    a, b = write_rows(tmp_path / "a.jsonl", rows([4, 5])), write_rows(tmp_path / "b.jsonl", rows([3, 2]))
    with known.server(tiny_model) as server:

        def versus(*sides):
            flags = ["-o", tmp_path / "out", "--url", server.url, "--deadline", 0, *QUICK]
            return run("prometheus-reward", "versus", *sides, *flags)

        server.refuses = lambda prompt: 400 if "Response A" in server.tokenizer.decode(prompt) else None
        assert versus(a, b).status == 1
        server.refuses, server.prompts_seen = lambda prompt: None, 0
        assert versus(a, b).status == 0
        assert server.prompts_seen == 4  # The comparisons, and none of the grades.
        assert versus(a, b).status == 0
        write_rows(b, rows([3, 3]))
        assert all("isn't from this job" in versus(*sides).err for sides in ((a, b), (b, a)))


def test_two_servers_with_one_name_each_give_their_own_samples(run, known_server, tiny_model, tmp_path, no_plots):
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in ("One", "Two", "Long " * 5000)])
    with (
        known.server(tiny_model, write=lambda *_: "quality 5", log=[]) as a,
        known.server(tiny_model, write=lambda *_: "quality 2" + " so" * 40, log=[]) as b,
    ):
        flags = ["--prompts", prompts, "-n", 2, "--max-tokens", 20, "-o", tmp_path / "out", "--url", known_server.url]
        ran = run("prometheus-reward", "versus", a.url, f"{b.url}#{tiny_model}", *flags, *QUICK)
    assert ran.status == 0, ran.err
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["wins"], report["prompts"], report["left_out"]["win_rate"]) == (4, 2, 2)
    assert "Completions of B that --max-tokens cut off: 4" in ran.err
    assert sorted(json.dumps(body) for _, body in a.log) == sorted(json.dumps(body) for _, body in b.log)


def test_a_model_and_its_adapter_are_in_memory_one_at_a_time(
    run, known_server, tiny_model, tmp_path, monkeypatch, no_plots
):
    import peft

    base = tiny.model()
    base.name_or_path = tiny_model
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(base, lora).save_pretrained(tmp_path / "adapter")
    engines, real_connect = [], Source.connect

    async def connect_alone(source):
        assert not any(engine() for engine in engines)
        engine = await real_connect(source)
        if not source.urls:
            engines.append(weakref.ref(engine))
        return engine

    def ties(a):
        flags = ["--prompts", prompts, "--max-tokens", 8, "-o", tmp_path / "out", "--overwrite", "--url", server.url]
        ran = run("prometheus-reward", "versus", a, tiny_model, *flags, *QUICK)
        assert ran.status == 0, ran.err
        return json.loads((tmp_path / "out/report.json").read_text())["mean_probability"]["value"] == 0.5

    monkeypatch.setattr(Source, "connect", connect_alone)
    prompts = write_rows(tmp_path / "p.jsonl", [{"prompt": "One"}, {"prompt": "Two"}])
    with known.hashed_server(tiny_model) as server:
        assert ties(tiny_model)  # The same seed.
        assert not ties(tmp_path / "adapter")
    assert len(engines) == 4


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("FILE FILE -n 2", "with --prompts"),
        ("MODEL FILE", "is a model"),
        ("127.0.0.1:1 FILE", "--prompts FILE"),
        ("MODEL FILE --prompts FILE", "is a file"),
        ("MODEL RUN --prompts FILE", "hasn't saved its model"),
        ("- -", "Only one"),
    ],
)
def test_wrong_usage(run, tiny_model, tmp_path, words, said):
    (tmp_path / "recipe.json").write_text("{}")
    given = {"FILE": write_rows(tmp_path / "a.jsonl", rows([3])), "MODEL": tiny_model, "RUN": tmp_path}
    ran = run("prometheus-reward", "versus", *(given.get(word, word) for word in words.split()), "-o", tmp_path / "out")
    assert ran.status == 2 and said in ran.err


def test_without_ties_the_interval_is_jeffreys_and_ties_narrow_it():
    seven_of_twenty = stats.rate([1] * 7 + [0] * 13)
    assert (seven_of_twenty.low, seven_of_twenty.high) == pytest.approx(beta.interval(0.95, 7.5, 13.5))
    assert stats.rate([0] * 20).high == pytest.approx(1 - 0.025 ** (1 / 20))
    assert 0.47 < stats.rate([0.5] * 100).low < 0.49


@pytest.mark.parametrize("points", [0, 0.5, 1])
def test_the_fit_stays_finite_where_all_results_are_the_same(points):
    estimate = win_rate_at_equal_length([[Point(points, (i - 20) / 40)] for i in range(50)])
    assert estimate.low <= estimate.value <= estimate.high and estimate.value == pytest.approx(points, abs=0.03)


@pytest.mark.parametrize(
    "name", ["A nearly always wins", "Half are ties", "The same, with 4 samples", "A is longer, and fails a fifth"]
)
def test_the_intervals_hold_the_true_rates_about_95_times_in_100(name):
    plain, at_equal_length, given = versus_simulation.coverage(versus_simulation.WORLDS[name], prompts=60, trials=300)
    assert 0.92 <= plain <= 0.99 and 0.92 <= at_equal_length <= 0.99 and given > 0.9
