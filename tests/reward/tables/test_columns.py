"""`--column`, and the columns that must not go unread, through the commands, `JudgeReward` and recipes."""

import csv
import json
import logging

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import known
import literal
from json_lines import read_rows, write_rows
from prometheus_reward import Checklist, InputError, Judge, JudgeReward
from prometheus_reward.rows import at_path

ROW = {"prompt": "Name a fruit.", "completion": "apple quality 2"}
ITEMS = [{"criterion": "Says apple", "points": 3}, {"criterion": "Says pear", "points": 1}]
SENTENCES = ["Says apple at once", "Says pear at once"]
BY_ITEMS, BY_SENTENCES, BY_HELPFULNESS = 0.75, 0.5, 0.25
QUESTION = [{"role": "user", "content": "Name a fruit."}]


def reply(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module")
def server(tiny_model):
    with literal.server(tiny_model) as server:
        yield server


@pytest.fixture
def command(run, server, tmp_path):
    """Runs a command on rows or a file. Gives what it printed, and the rows that it wrote."""

    def command(name, source, *columns, flags=(), status=0):
        if isinstance(source, list):
            source = write_rows(tmp_path / "in.jsonl", source)
        server.log.clear()
        words = [word for column in columns for word in ("--column", column)]
        judge = ["--url", server.url, "--feedbacks", 0, "--overwrite"]
        ran = run("prometheus-reward", name, source, "-o", tmp_path / "out.jsonl", *judge, *words, *flags)
        assert ran.status == status, ran.err
        return ran.err, [] if status else read_rows(tmp_path / "out.jsonl")

    return command


@pytest.fixture
def reward_of(server):
    def reward_of(row, **options):
        columns = {name: [cell] for name, cell in row.items() if name not in ROW}
        reward = JudgeReward(Judge(url=server.url, feedbacks=0), **options)
        return reward([row["prompt"]], [row["completion"]], **columns)[0]

    return reward_of


@given(st.lists(st.text("abc", min_size=1) | st.integers(0, 2), min_size=1, max_size=4), st.booleans())
def test_a_path_finds_what_is_nested_also_in_json_text(steps, as_text):
    value = "found"
    for step in reversed(steps):
        value = {step: value} if isinstance(step, str) else [None] * step + [value]
        value = json.dumps(value) if as_text else value
    path = ".".join(map(str, steps))
    assert (at_path(value, path), at_path(value, f"{path}.0"), at_path(value, f"z.{path}")) == ("found", None, None)


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"request": {"input": QUESTION}, "reply": {"output": [reply("quality 4")]}}, "request.input", "reply.output"),
        ({"messages": [*QUESTION, reply({"answer": "quality 4"})]}, "messages.0", "messages.-1.content.answer"),
        ({"Log": [*QUESTION, reply("quality 4"), {"role": "user", "content": "Bye"}]}, "log.0", "log.1"),
        ({"a.b": "Name a fruit.", "a": {"b": "Other", "c": "quality 4"}}, "a.b", "a.c"),
    ],
)
@pytest.mark.parametrize("as_csv", [False, True])
def test_score_reads_paths_and_writes_the_row_as_it_came(command, server, tmp_path, row, prompt, completion, as_csv):
    source = [row]
    if as_csv:
        row = {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}
        source = tmp_path / "in.csv"
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([["A title"], row, row.values()])
    summary, [scored] = command("score", source, f"prompt={prompt}", f"completion={completion}")
    assert scored["score"] == pytest.approx(4)
    assert dict(list(scored.items())[: len(row)]) == row and list(scored)[len(row)] == "score"
    assert "###Request:\nName a fruit.\n" in known.prompts(server)[0]
    assert f"completion from {completion!r}" in summary and "not read" not in summary


def test_pairs_read_paths(command):
    row = {"input": {"messages": QUESTION}, "preferred": [reply("quality 2")], "other": [reply("quality 4")]}
    assert "path into a column" in command("pairs", [row], status=2)[0]
    _, [pair] = command("pairs", [row], "prompt=input.messages", "chosen=preferred", "rejected=other")
    assert (pair["prompt"], pair["chosen"], pair["rejected"]) == (QUESTION, row["other"], row["preferred"])


def test_a_path_that_no_row_has_is_refused(command, reward_of):
    assert "no column 'meta.gold'" in command("score", [ROW | {"meta": {}}], "reference=meta.gold", status=2)[0]
    with pytest.raises(InputError, match="no column 'golden'"):
        reward_of(ROW | {"gold": "pear"}, columns={"reference": "golden"})
    with pytest.raises(InputError, match=r"no column 'meta\.glod'"):
        reward_of(ROW | {"meta": {"gold": "pear"}}, columns={"reference": "meta.glod"})
    for cell in (["pear"], "pear"):
        with pytest.raises(InputError, match=r"no column 'meta\.1'"):
            reward_of(ROW | {"meta": cell}, columns={"reference": "meta.1"})
    assert reward_of(ROW | {"meta": {"gold": None}}, columns={"reference": "meta.gold"}) == pytest.approx(
        BY_HELPFULNESS
    )


def test_a_path_into_broken_json_fails_its_row(command):
    whole = json.dumps({"checks": ITEMS})
    _, [good, broken] = command("score", [ROW | {"meta": whole}, ROW | {"meta": whole[:-9]}], "rubric=meta.checks")
    assert (good["reward"], broken["reward"]) == (pytest.approx(BY_ITEMS), None)
    assert "'meta' isn't valid JSON" in broken["error"]


def test_a_list_that_a_path_reads_from_is_not_taken_for_criteria(command):
    row = {"prompt": ROW["prompt"], "replies": [ROW["completion"], "A pear is a fruit."]}
    _, [scored] = command("score", [row], "completion=replies.0")
    assert scored["reward"] == pytest.approx(BY_HELPFULNESS)


def test_our_grades_of_criteria_are_not_taken_for_criteria(command, tmp_path):
    (tmp_path / "checks.json").write_text(json.dumps(ITEMS))
    _, [scored] = command("score", [ROW], flags=["--rubric", tmp_path / "checks.json"])
    _, [again] = command("score", [ROW | {"criteria_a": scored["criteria"]}])
    assert again["reward"] == pytest.approx(BY_HELPFULNESS)


def test_criteria_as_python_prints_them_stop_the_fall_back_too(command):
    assert "--column rubric=checks" in command("score", [ROW | {"checks": str(ITEMS)}], status=2)[0]


@pytest.mark.parametrize(
    ("rubric", "settings", "message"),
    [
        (SENTENCES, ["points=weights"], "has no key `weights`"),
        ([{"criterion": "Says apple", "points": 3, "weight": -1}], [], "--column points=weight"),
    ],
)
def test_points_that_would_be_ignored_are_refused(run, server, tmp_path, rubric, settings, message):
    source = write_rows(tmp_path / "in.jsonl", [ROW | {"rubric": rubric, "weights": [1, 5]}])
    flags = [word for setting in settings for word in ("--column", setting)]
    ran = run("prometheus-reward", "score", source, "-o", tmp_path / "out.jsonl", "--url", server.url, *flags)
    assert ran.status
    assert message in ran.err


def test_no_points_makes_pairs_count_alike_too(reward_of):
    row = ROW | {"rubric": [["Says apple", 3], ["Says pear", 1]]}
    assert reward_of(row, columns={"points": ""}) == pytest.approx(BY_SENTENCES)


def test_a_setting_that_a_checklist_would_ignore_is_refused(reward_of):
    checklist = Checklist([("Says apple", 5), ("Says pear", -3)])
    with pytest.raises(InputError, match="to the `Checklist`"):
        reward_of(ROW, rubric=checklist, negative_points="requirements")


@pytest.mark.parametrize(
    ("columns", "path", "reward"),
    [
        ({"criteria": ITEMS}, "criteria", BY_ITEMS),
        ({"rubric_json": json.dumps(ITEMS)}, "rubric_json", BY_ITEMS),
        ({"extra_info": {"index": 3, "checklist": ITEMS}}, "extra_info.checklist", BY_ITEMS),
        ({"meta": json.dumps({"rubrics": json.dumps(SENTENCES)})}, "meta.rubrics", BY_SENTENCES),
        ({"rubric_1": ["Says apple", "Says pear"]}, "rubric_1", BY_SENTENCES),
        ({"must_do": SENTENCES}, "must_do", BY_SENTENCES),
        ({"marks": [["Says apple", 3], ["Says pear", 1]]}, "marks", BY_ITEMS),
    ],
)
def test_criteria_in_an_unread_column_stop_the_fall_back_to_helpfulness(command, reward_of, columns, path, reward):
    row = ROW | columns
    assert f"--column rubric={path}" in command("score", [row], status=2)[0]
    with pytest.raises(InputError, match=f"rubric={path}"):
        reward_of(row)

    summary, [scored] = command("score", [row], f"rubric={path}")
    assert scored["reward"] == reward_of(row, columns={"rubric": path}) == pytest.approx(reward)
    assert f"Rubric: each row's own, from {path!r}" in summary
    assert {name: scored[name] for name in row} == row

    _, [scored] = command("score", [row], flags=["--rubric", "helpfulness"])
    assert scored["reward"] == reward_of(row, columns={"rubric": ""}) == pytest.approx(BY_HELPFULNESS)


@pytest.mark.parametrize(
    "columns",
    [
        {"tags": ["machine learning", "food"], "scores": [1, 2], "id": "a b c d"},
        {"topics": ["food", "fruit", "fruit of trees"], "audio": False, "plot": "a.png", "image_id": "7"},
        {"answers": ["pear", "plum"], "meta": {"source": "a long title of a book", "rubric_id": 7}},
        {"earlier": [*QUESTION, reply("I would rather not.")], "reference_url": "x", "images": [], "criteria": None},
    ],
)
def test_other_columns_are_only_listed(command, reward_of, caplog, monkeypatch, columns):
    summary, [scored] = command("score", [ROW | columns])
    monkeypatch.setattr(logging.getLogger("prometheus_reward"), "propagate", True)
    assert scored["reward"] == reward_of(ROW | columns) == pytest.approx(BY_HELPFULNESS)
    for told in (summary, caplog.text):
        assert "Rubric: helpfulness, the default" in told
        assert f"Columns not read: {', '.join(map(repr, columns))}." in told


def test_a_named_column_wins_over_our_names(command, reward_of):
    row = ROW | {"rubric": "honesty", "mine": ITEMS}
    _, [scored] = command("score", [row], "checklist=mine")
    assert scored["reward"] == reward_of(row, columns={"checklist": "mine"}) == pytest.approx(BY_ITEMS)


@pytest.mark.parametrize(
    ("items", "keys", "reward"),
    [
        ([{"criterion": "Says apple", "score": 2}, {"criterion": "Says pear", "score": 6}], ["points=score"], 0.25),
        ([{"title": "Says apple", "notes": {"worth": 6}}], ["criterion=title", "points=notes.worth"], 1),
        ([{"ask": "Says apple", "axis": "a"}, {"ask": "Says fig", "axis": "b"}], ["criterion=ask", "points="], 0.5),
        (
            [{"question": "Says pear", "passes": "YES"}, {"question": "Says apple", "passes": "NO"}],
            ["criterion=question", "points=passes", "points.YES=2", "points.NO=-1"],
            -0.5,
        ),
    ],
)
def test_an_items_keys_can_be_named_and_each_missing_setting_is_asked_for(command, reward_of, items, keys, reward):
    row = ROW | {"rubric": items}
    for count, missing in enumerate(keys):
        assert f"--column {missing.partition('=')[0]}=" in command("score", [row], *keys[:count], status=1)[0]
    _, [scored] = command("score", [row], *keys)
    assert scored["reward"] == reward_of(row, columns=keys) == pytest.approx(reward)


@pytest.mark.parametrize("name", ["reference_response", "Expected Answer", "references"])
def test_a_reference_under_another_name_is_read_or_left_out_but_never_ignored(command, server, name):
    row = ROW | {name: "A quince"}
    assert f"--column reference={name}" in command("score", [row], status=2)[0]
    for setting, is_shown in ((name, True), ("", False)):
        command("score", [row], f"reference={setting}")
        assert ("A quince" in known.prompts(server)[0]) == is_shown


@pytest.mark.parametrize(
    "columns",
    [
        {"images": ["a.jpg"]},
        {"Video": "a.mp4"},
        {"scan": {"bytes": "", "path": "a"}},
        {"entrada": ["data:image/png;base64,AAAA"]},
        {"image_url": "https://example.com/7"},
        {"meta": {"screenshot": "shots/a b.PNG"}},
    ],
)
def test_a_row_with_an_image_is_not_graded_blind(command, reward_of, caplog, monkeypatch, columns):
    _, [with_image, without] = command("score", [ROW | columns, ROW])
    assert (with_image["score"], without["score"]) == (None, pytest.approx(2))
    assert "--column images=" in with_image["error"]
    monkeypatch.setattr(logging.getLogger("prometheus_reward"), "propagate", True)
    assert reward_of(ROW | columns) is None
    assert "was not judged" in caplog.text
    assert reward_of(ROW | columns, columns={"images": ""}) == pytest.approx(BY_HELPFULNESS)


def test_a_datasets_own_reward_can_be_kept(command):
    row = ROW | {"reward": 1.0, "error": "timeout"}
    assert "--column reward=judge_reward" in command("score", [row], status=2)[0]
    _, [scored] = command("score", [row], "reward=judge_reward", "error=")
    assert (scored["reward"], scored["error"], scored["judge_reward"]) == (1, "timeout", pytest.approx(0.25))
    assert "same name" in command("score", [ROW], "reward=score", status=2)[0]


@pytest.mark.parametrize("algorithm", ["grpo", "dpo"])
def test_a_recipe_reads_columns_as_the_commands_do(run, server, tiny_model, tmp_path, algorithm):
    items = [{"ask": "Says apple", "worth": 2}, {"ask": "Avoids all mud", "worth": -1}]
    rows = [{"input": {"text": f"Question {i}"}, "meta": {"items": items}, "reference": "Secret"} for i in range(4)]
    dataset = str(write_rows(tmp_path / "prompts.jsonl", rows))
    recipe = {"model_name_or_path": tiny_model, "judge_url": server.url, "feedbacks": 0, "max_steps": 1}
    recipe |= {"dataset_name": dataset, "heldout_dataset_name": dataset, "output_dir": str(tmp_path / "out")}
    recipe |= {"num_generations": 2, "max_completion_length": 5, "per_device_train_batch_size": 4, "report_to": "none"}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    def train(*flags):
        server.log.clear()
        return run("prometheus-train", algorithm, "--config", tmp_path / "recipe.yaml", "--column", *flags)

    assert "--column rubric=meta.items" in train("prompt=input.text").err
    columns = ["prompt=input.text", "rubric=meta.items", "criterion=ask", "points=worth", "reference="]
    assert "negative_points" in train(*columns).err
    assert "Rubric: each row's own, from 'meta.items'" in train(*columns, "--negative_points", "faults").err
    asked = known.prompts(server)
    assert {prompt.rpartition("\n- ")[2].partition("\n")[0] for prompt in asked} == {"Says apple", "Avoids all mud"}
    assert not any("Secret" in prompt for prompt in asked)
