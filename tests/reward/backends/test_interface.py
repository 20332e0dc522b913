"""A judge that has no tokenizer and sees only messages works everywhere above the seam."""

import json

import pytest

from json_lines import read_rows, write_rows
from known import quality
from prometheus_reward import Checklist, Judge, JudgeReward
from prometheus_reward.backends import Reading, Settings
from prometheus_reward.errors import Failure
from prometheus_reward.judging import connection
from prometheus_reward.runtime import Cache


class TextReader:
    """It gives an answer the quality that it states, and the top grade to one that calls itself superb."""

    def __init__(self, renderer):
        self.format, self._renderer = renderer.format, renderer

    async def read(self, cases):
        return [self._reading(case) for case in cases]

    async def likelihoods(self, text, cases, before=""):
        return [[] for _ in cases]

    def too_long(self, cases):
        return [None] * len(cases)

    def task_failure(self, task, answer_tokens):
        return None

    def _reading(self, case):
        if any(len(answer.text) > 1000 for answer in case.answers):
            return Failure("completion too long: the server says so", "completion")
        return Reading((self._probs(case),), [], 1.0)

    def _probs(self, case):
        content = self._renderer.messages(case)[-1]["content"]
        assert all(answer.text in content for answer in case.answers if answer.text.isalpha())
        grades = [grade_of(answer.text) for answer in case.answers]
        if len(grades) == 2:
            return (0.9, 0.1) if grades[0] > grades[1] else (0.1, 0.9)
        lowest, highest = min(self.format.values), max(self.format.values)
        wanted = grades[0] if len(self.format.values) == 5 else (highest if grades[0] > 3 else lowest)
        return tuple(float(value == wanted) for value in self.format.values)


def grade_of(text):
    if "superb" in text:
        return 5
    return quality(text) if "quality " in text and "(not shown)" not in text else 1


class TextBackend:
    model, context, concurrency, cache = "text-only", 8192, 4, Cache()

    def reader(self, renderer, settings):
        return TextReader(renderer)

    def stored_settings(self):
        return {}

    def default_settings(self, layout_if_unknown):
        return Settings(feedbacks=0, layout="plain")

    async def with_stores(self, job, shared):
        return self

    def cold(self, seed):
        return self

    def share_with_other_clients(self):
        pass


@pytest.fixture(autouse=True)
def text_backend(monkeypatch):
    async def open_backend(options):
        return TextBackend()

    monkeypatch.setattr(connection, "open_backend", open_backend)


def test_grades_comparisons_checklists_and_rewards():
    judge = Judge("text-only")
    [grade] = judge.grade(["Q"], ["It has quality 2. This reply is superb."])
    assert (grade.score, grade.appeals) == (2, ["This reply is superb."])
    assert judge.compare(["Q"], ["quality 2"], ["quality 4"])[0].winner == "B"
    assert judge.grade(["Q"], ["quality 4"], Checklist(["Is good"]))[0].reward == 1
    assert JudgeReward(judge)(["Q", "Q"], ["quality 5", "quality 3"]) == [1, 0.5]


def test_a_pair_that_only_the_server_finds_too_long_is_no_tie():
    [verdict] = Judge("text-only").compare(["Q"], ["quality 2"], ["word " * 300])
    assert (verdict.p_a, verdict.failures) == (None, (None, "completion too long: the server says so"))


def test_score_audit_and_versus(run, tmp_path):
    def file_of(name, *grades):
        rows = [{"prompt": f"Q{i}", "completion": f"quality {n}", "label": n} for i in range(3) for n in grades]
        return write_rows(tmp_path / name, rows)

    def succeeds(*words):
        ran = run("prometheus-reward", *words, "--judge", "text-only")
        assert ran.status == 0, ran.err

    succeeds("score", file_of("both.jsonl", 2, 4), "-o", tmp_path / "scored.jsonl")
    assert [row["score"] for row in read_rows(tmp_path / "scored.jsonl")] == [2, 4] * 3
    succeeds("audit", tmp_path / "both.jsonl", "-o", tmp_path / "audit")
    assert json.loads((tmp_path / "audit/report.json").read_text())["judge"] == "text-only"
    succeeds("versus", file_of("a.jsonl", 4), file_of("b.jsonl", 2), "-o", tmp_path / "versus")
    assert json.loads((tmp_path / "versus/report.json").read_text())["win_rate"] == 1
