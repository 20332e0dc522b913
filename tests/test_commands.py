"""`score`, `compare`, `best-of-n` and `pairs`."""

import io
import json
import sys

import pyarrow as pa
import pytest
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from conftest import read_rows, write_rows
from prometheus_reward import Rubric
from prometheus_reward.judging import connect
from prometheus_reward.judging.preferences import find_preferences
from prometheus_reward.rows.tasks import Task
from prometheus_reward.runtime import loop
from toy import QUIET


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def judged(run, known_server, tmp_path):
    def judged(command, rows, *flags):
        source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        output.unlink(missing_ok=True)
        ran = run(
            "prometheus-reward", command, source, "-o", output, "--url", known_server.url, "--feedbacks", 0, *flags
        )
        return ran, read_rows(output) if output.exists() else None

    return judged


def test_score(judged):
    rows = [
        {"id": "007", "prompt": "Q", "completion": "quality 4 {braces} {0}"},
        {"id": 2, "prompt": "Q", "completion": "garble"},
        {"id": 3, "prompt": "Q"},
        {"id": 4, "prompt": [user("Q")], "completion": [assistant("")]},
    ]
    ran, out = judged("score", rows)
    assert (ran.status, ran.out) == (0, "")
    assert [{name: got[name] for name in row} for row, got in zip(rows, out, strict=True)] == rows
    assert [row["score"] for row in out] == [pytest.approx(4), None, None, 1]
    assert list(out[0])[3:] == ["score", "reward", "probs", "feedback", "rule", "error"]
    assert out[2]["error"].startswith("line 3: bad completion")
    for said in (
        "4 rows",
        "2 with an error",
        "Rubric: helpfulness",
        "line 2: no verdict",
        "empty: 1",
        "Mean grade 2.50",
    ):
        assert said in ran.err


def test_compare(judged):
    _, [row] = judged("compare", [{"prompt": "Q", "completion_a": "quality 2", "completion_b": "quality 3"}])
    assert (row["p_a"], row["winner"]) == (pytest.approx(0.269, abs=1e-3), "B")


@pytest.mark.parametrize(("method", "rewards"), [("absolute", pytest.approx([0.25, 1, 0])), ("pairwise", None)])
def test_best_of_n(judged, method, rewards):
    rows = [{"prompt": "Q", "completions": each} for each in (["quality 2", "quality 5", ""], [], "no list")]
    _, (good, *bad) = judged("best-of-n", rows, "--method", method)
    assert (good["completion"], good["best"], good["rewards"]) == ("quality 5", 1, rewards)
    assert all(row["error"] and row["completion"] is None for row in bad)


@pytest.mark.parametrize("served", [False, True])
def test_sampling_from_a_policy(judged, tiny_model, known_server, served):
    policy = ["--policy-url", known_server.url] if served else ["--policy", tiny_model]
    rows = [{"prompt": "Q"}, {"prompt": [user("R")]}, {"prompt": None}]
    ran, (plain, chat, bad) = judged("best-of-n", rows, *policy, "-n", 3, "--max-tokens", 8)
    assert len(set(plain["completions"])) == 3
    assert plain["completion"] == plain["completions"][plain["best"]]
    assert chat["completion"][0]["role"] == "assistant"
    assert "bad prompt" in bad["error"]
    assert "cut off at the token limit: " in ran.err
    assert judged("best-of-n", rows[::-1], *policy, "-n", 3, "--max-tokens", 8)[1][2] == plain


@pytest.mark.parametrize(("method", "gap"), [("absolute", 0.75), ("pairwise", 0.905)])
def test_pairs(judged, method, gap):
    groups = [["quality 3", "quality 5, longer", "garble", "quality 2"], ["tie", "tied"], ["same", "same "]]
    rows = [{"prompt": f"Q{i}", "completions": group, "id": i} for i, group in enumerate(groups)]
    ran, out = judged("pairs", rows, "--method", method)
    best = {"prompt": "Q0", "chosen": "quality 5, longer", "rejected": "quality 2", "id": 0}
    assert out == [best | {"reward_gap": pytest.approx(gap, abs=1e-3)}]
    for said in ("gap below the minimum: 1", "two distinct completions: 1", "chosen one is the longer: 1"):
        assert said in ran.err
    assert len(judged("pairs", rows, "--method", method, "--all-pairs")[1]) == 3
    _, labelled = judged("pairs", rows, "--method", method, "--all-pairs", "--format", "kto")
    assert {row["completion"]: row["label"] for row in labelled} == {"quality 5, longer": True, "quality 2": False}


@given(
    st.lists(
        st.sampled_from(["", "x [RESULT] 5", "garble", "a", "b", "quality 1", "quality 3.1", "quality 5"]), max_size=12
    ),
    st.sampled_from(["absolute", "pairwise"]),
    st.booleans(),
    st.sampled_from([0, 0.05, 0.6]),
)
def test_a_pair_is_never_a_tie_and_a_failure_is_never_chosen(judge, texts, method, every_pair, min_gap):
    group = (Task("Q", Rubric("Is it good?")), texts)
    [found] = loop.run(find_preferences(connect(judge), [group], method, every_pair, min_gap))
    for pair in found.pairs:
        assert pair.gap >= max(min_gap, 1e-12)
        assert {texts[pair.chosen], texts[pair.rejected]} not in ({"a", "b"}, {texts[pair.chosen]})
        assert texts[pair.chosen] not in ("", "x [RESULT] 5")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q", "chosen": "quality 1", "rejected": "quality 5"}, "Q"),
        (
            {"chosen": "Human: Q\n\nAssistant: quality 1", "rejected": "Human: Q\n\nAssistant: quality 5"},
            "Human: Q\n\nAssistant:",
        ),
        ({"chosen": [user("Q"), assistant("quality 1")], "rejected": [user("Q"), assistant("quality 5")]}, [user("Q")]),
        (
            {
                "prompt": "Q",
                "chosen": [user("Q"), assistant("quality 1")],
                "rejected": [user("Q"), assistant("quality 5")],
            },
            [user("Q")],
        ),
    ],
)
def test_relabelling(judged, row, prompt):
    ran, [pair] = judged("pairs", [row | {"model_chosen": "old", "model_rejected": "new"}])
    assert (pair["model_chosen"], pair["model_rejected"]) == ("new", "old")
    assert pair["prompt"] == prompt
    assert "quality 5" in str(pair["chosen"])
    assert "Q" not in str(pair["chosen"])
    assert "label the judge reversed: 1" in ran.err


@pytest.mark.parametrize("prompt", ["Question ", [user("Question")]], ids=["plain", "chat"])
@pytest.mark.parametrize("name", ["DPO", "Reward", "KTO"])
def test_the_pairs_feed_trl_unchanged(judged, tiny_model, tmp_path, prompt, name):
    rows = [{"prompt": prompt, "completions": [f"quality 2 #{i}", "quality 4"]} for i in range(4)]
    judged("pairs", rows, *["--format", "kto"] * (name == "KTO"))
    settings = {key: value for key, value in QUIET.items() if key != "max_completion_length"}
    args = getattr(trl, f"{name}Config")(str(tmp_path), max_steps=1, **settings)
    pairs = Dataset.from_json(str(tmp_path / "out.jsonl"), cache_dir=str(tmp_path))
    assert getattr(trl, f"{name}Trainer")(tiny_model, args=args, train_dataset=pairs).train().training_loss > 0


def test_stdin_to_stdout_in_input_order(run, known_server, monkeypatch):
    table = "prompt,completion\n" + "".join(f"Q{i % 7},quality {1 + i % 5} #{i}\n" for i in range(1500))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(table.encode()))))
    ran = run("prometheus-reward", "score", "-", "-o", "-", "--url", known_server.url, "--feedbacks", 0)
    assert [round(json.loads(line)["score"]) for line in ran.out.splitlines()] == [1 + i % 5 for i in range(1500)]


def test_parquet_columns_keep_their_types(run, known_server, tmp_path):
    table = pa.table({"prompt": ["Q"], "completion": ["A"], "id": pa.array([7], pa.int8())})
    parquet.write_table(table, source := tmp_path / "in.parquet")
    run("prometheus-reward", "score", source, "-o", tmp_path / "out.parquet", "--url", known_server.url)
    out = parquet.read_table(tmp_path / "out.parquet")
    assert out.select(table.column_names) == table
    assert out.schema.field("error").type == pa.string()


@pytest.mark.parametrize(
    ("row", "flags", "status", "message"),
    [
        ({"prompt": "Q", "answer": "A"}, [], 2, "Its columns are: prompt, answer"),
        ({"prompt": "Q", "completion": "A", "score": 5}, [], 2, "overwrite the input's column 'score'"),
        ({"prompt": "Q", "completion": "A"}, ["--rubric", "helpfullness"], 2, "Did you mean"),
        ({"prompt": "Q", "completion": "A"}, ["--layout", "sideways"], 2, "sideways"),
        ({"prompt": "Q", "completion": "garble"}, [], 1, "No row could be judged"),
    ],
)
def test_expected_failures_are_one_message_and_leave_no_output(judged, row, flags, status, message):
    ran, out = judged("score", [row], *flags)
    assert (ran.status, out) == (status, None)
    assert message in ran.err
    assert "Traceback" not in ran.err
