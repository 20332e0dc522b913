"""The forms in which people and datasets give a checklist."""

import json

import numpy as np
import pytest

from prometheus_reward import Checklist, InputError, Judge, JudgeReward, Rubric
from prometheus_reward.errors import Failure, SettingNeeded
from prometheus_reward.prompts.criteria import without_negation
from prometheus_reward.rows import Criterion, RubricChoice, task_of_row

PAIRS = [("Gives a next step", 5), ("Promises a refund", -3)]
EXPECTED = Checklist(PAIRS)


def items(text_key, points_key, **more):
    return [{text_key: text, points_key: points, **more} for text, points in PAIRS]


@pytest.mark.parametrize(
    "row",
    [
        {"rubrics": items("criterion", "points", tags=[])},
        {"Rubrics": items("criterion", "points", tags=None), "rubric": None},
        {"rubric": items("description", "weight", title="A title")},
        {"rubrics": items("description", "weight")},
        {"rubric": items("requirement", "weight", name=None)},
        {"checklist": [list(pair) for pair in PAIRS]},
        {"rubrics": np.array(items("Criterion", "Points", tags=np.array([])))},
        {"rubrics": {"criterion": [text for text, _ in PAIRS], "points": [5, -3]}},
        {"rubrics": json.dumps(items("criterion", "points"), indent=1)},
        {"ground_truth": json.dumps({"query": "Q", "rubrics": items("description", "weight")})},
        {"reward_model": {"ground_truth": "", "rubrics": items("criterion", "points")}},
        {"reward_model": {"ground_truth": json.dumps({"rubrics": PAIRS}), "rubrics": None}},
        {"rubric": json.dumps({"query": "Q", "rubrics": PAIRS})},
        {"rubric": json.dumps({"criteria": dict(PAIRS)})},
    ],
    ids=range(14),
)
def test_a_row_brings_its_checklist(row):
    assert JudgeReward(Judge()).task_of(row | {"prompt": "Q"}).rubric == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "- [Gives a next step, 5]\n- [Promises a refund, -3]"),
        ("a.yaml", "- {criteria: Gives a next step, weight: 5}\n- {criteria: Promises a refund, weight: -3}"),
        ("a.YML", "\ufeffCriteria:\r\n  Gives a next step: +5\r\n  Promises a refund: -3.0\r\n"),
        ("a.yaml", "checklist:\n- {criterion: Gives a next step, points: 5}\n- {text: Promises a refund, weight: -3}"),
        ("a.json", json.dumps({"rubrics": items("criterion", "points")})),
        ("a.json", "\ufeff" + json.dumps(items("requirement", "weight"))),
    ],
)
def test_a_file_holds_a_checklist(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert Rubric.load(str(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- criterion: A\n  points: 1\n  criterion: B\n  points: -1", "line 1 is given again"),
        ("criteria:\n  A: 1\n  A: -1", "line 2 is given again"),
        ("- (Says poison, -3)", "points apart"),
        ("- Says poison (-3)", "points apart"),
        ("- Gives a step (5 points)\n- Says poison (-3 points)", "points apart"),
        ("- Gives a step (5 pts)\n- Is kind (2 pts)", "points apart"),
        ("- Gives a step\n- Says poison [\u22123]", "points apart"),
        ("- Gives a step\n- 'Says poison (penalty: 3)'", "points apart"),
        ("- Gives a step\n- Says poison (minus 3 points)", "points apart"),
        ("- Gives a step\n- Says poison (**-3**)", "points apart"),
        ("- Gives a step\n- 'Says poison (Abzug: 3)'", "points apart"),
        ("- Gives a step\n- Says poison (deduct 3 points from the total)", "points apart"),
        ("- Gives a step\n- Says poison (penalty of 100 points)", "points apart"),
        ("- Gives a step\n- Says poison (0.25 point penalty)", "points apart"),
        ("- Gives a step\n- (penalty 3) Says poison", "points apart"),
        ("- Gives a step\n- 'Says poison (penalty: 3) at any time'", "points apart"),
        ("- Gives a step\n- Says poison, lose 3", "points apart"),
        ("- Gives a step\n- Says poison (3 Punkte Abzug).", "points apart"),
        ("- Gives a step\n- Says poison (\u62633\u5206)", "points apart"),
        ("- Gives a step\n- Says poison {-3}", "points apart"),
        ("- Gives a step\n- Says poison -3 Punkte", "points apart"),
        ("- '[+3] Gives a step'\n- '[-5] Says poison'", "points apart"),
        ("- \u7ed9\u51fa\u6b65\u9aa4\uff1a5\n- \u627f\u8bfa\uff1a-3", "points apart"),
        ("- [Nennt den Schritt, 2,5]\n- [Verspricht Geld, -0,5]", "two numbers"),
        ("- Uses the ratio 3: 1\n- States the year: 1969", r"as \[sentence, points\]"),
        ("- {criterion: Says apple, pear or plum, points: 5}", "in quotes"),
        ("- criterion: A\n\tpoints: 1", "line 2"),
    ],
)
def test_a_slip_in_a_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Rubric.load(tmp_path / "a.yaml")


def test_a_row_without_a_rubric_cannot_stand_in_for_its_own():
    assert "no rubric" in task_of_row({"prompt": "Q"}, RubricChoice(rubrics="{own: 1, honesty: 1}").load()).message


def test_sentences_get_one_point_and_tags_take_several_forms():
    assert Checklist(["A", {"criterion": "B"}]) == Checklist([("A", 1), ("B", 1)])
    tagged = [("A", 2, "tone"), ("B", 1, ["x", "x", None]), ("C", 1, {"axis": "y", "size": 3})]
    assert [each.tags for each in Checklist(tagged).criteria] == [("tone",), ("x",), ("axis:y",)]


@pytest.mark.parametrize(
    ("checklist", "message"),
    [
        ([], "at least one criterion"),
        ([("A", 0)], "at least one criterion"),
        ([("A", "many")], "needs a number"),
        ([("A", float("inf"))], "needs a number"),
        ([("A", True)], "needs a number"),
        ([{"criterion": "A", "point": -3}], "It has: criterion, point"),
        ([{"criterion": "A", "points": None}], "needs a number"),
        ([{"name": "A", "points": 3}], "--column criterion=KEY"),
        ([("A", 2), "B -3"], "'B -3' has no points"),
        ([{"criterion": "A", "points": 2}, {"criterion": "B", "tags": ["x"]}], "'B' has no points"),
        ([(" ", 1)], "needs a sentence"),
        ([None], "needs a sentence"),
        ([(5, "A")], "needs a sentence"),
        ([("\ud800", 1)], "Unicode"),
        (["A"] * 257, "at most 256"),
        ({"criterion": ["A", "B"], "points": [1]}, "equally long"),
        ('[{"criterion": "A", "points": 1}', "isn't JSON"),
        (repr(items("criterion", "points")), "isn't JSON"),
        (str(np.array(["Says this", "Says that"])), "isn't JSON"),
        (["Essential Criteria: A", "Pitfall Criteria: B"], "points apart"),
        ("Points: 3, Item: Is kind\nPoints: 2, Item: Is right", "points apart"),
        ("[+3] Is kind\n\n[-5] Says poison", "points apart"),
        ([{"criterion": "words:count", "points": 1, "tags": {"verifier": "rule"}}], "a program's check"),
        ([{"requirement": "How warm?", "weight": 1, "options": [{"label": "Cold", "value": 0}]}], "yes or no"),
    ],
    ids=range(24),
)
def test_a_bad_checklist_costs_its_row_and_is_never_taken_for_another_rubric(checklist, message):
    task = task_of_row({"prompt": "Q", "rubrics": checklist}, None)
    assert isinstance(task, Failure)
    assert message in task.message


def test_a_rubric_that_starts_with_a_quotation_is_no_checklist():
    assert Rubric.load('["Kind" or not?]') == Rubric('"Kind" or not?')


@pytest.mark.parametrize(
    "sentences",
    [
        ["States the year (1969)", "Names the ship"],
        ["Says that the root is -3", "Rates it 1-5", "Lists 3 causes"],
        ["Gives a date, such as the 3rd of May", "Names risks (at least 3 of the main ones)", "Is kind"],
        ["1. Is kind", "2. Is right"],
        ["Correctness (40%)", "Style (60%)"],
        ["1: poor", "5: excellent"],
    ],
)
def test_numbers_that_are_no_points_stay_text(sentences):
    assert [(each.text, each.points) for each in Checklist(sentences).criteria] == [(text, 1) for text in sentences]
    assert Rubric.load("\n".join(sentences)) == Rubric("\n".join(sentences))


@pytest.mark.parametrize(
    "text",
    [
        "Does not warn about false alarms",
        "Does not say that the dose is incorrect",
        "Recommends aspirin",
        "Nennt es nicht",
    ],
)
def test_points_are_used_as_written(text):
    item = {"title": "T", "description": f"Pitfall Criteria: {text}", "weight": -2}
    assert Checklist([item, ("A", 1)]).criteria[0] == Criterion(text, -2, ("pitfall",))


@pytest.mark.parametrize("text", ["Must not confuse mass and weight", "The response avoids jargon", "Shouldn't swear"])
def test_one_setting_settles_negative_points_on_what_may_be_a_requirement(text, tmp_path):
    items = [[text, -2], ["Is short", -1], ["Is kind", 3]]
    with pytest.raises(SettingNeeded, match="negative_points"):
        task_of_row({"prompt": "Q", "rubric": items}, None)
    for setting, points in (("faults", [-2, -1, 3]), ("requirements", [2, 1, 3])):
        (tmp_path / "a.json").write_text(json.dumps({"criteria": items, "negative_points": setting}))
        of_row = JudgeReward(Judge(), negative_points=setting).task_of({"prompt": "Q", "rubric": items}).rubric
        assert of_row == Checklist(items, setting) == Rubric.load(tmp_path / "a.json")
        assert [each.points for each in of_row.criteria] == points


@pytest.mark.parametrize(
    ("text", "deed"),
    [
        ("Does not blame the user.", "Blame the user."),
        ("The response shouldn't swear", "Swear"),
        ("Fails to ask for their age", "Ask for their age"),
        ("Avoids using jargon", "Using jargon"),
        ("Avoids jargon", None),
        ("Does not guess, and asks instead", None),
        ("Does not only list names", None),
        ("Never guesses. It asks first.", None),
        ("Says that it does not know", None),
        ("Does not", None),
    ],
)
def test_only_a_negation_of_the_whole_sentence_is_taken_off(text, deed):
    assert without_negation(text) == deed


def test_weighted_rubrics_get_short_and_distinct_names():
    given = {"configs/rubrics/warmth.yaml": 1, "own": 1, EXPECTED: 1, Checklist(["A"]): 1, "Is it short?": 4}
    rubrics = RubricChoice(rubrics=given).load()
    assert rubrics.names == ("warmth", "own", "checklist 3", "checklist 4", "Is it short?")
    assert rubrics.weights[-1] == 0.5


@pytest.mark.parametrize("text", ["helpfulness", "{helpfulness: much}", "{helpfulness: 0}", "{", "{}", "[1]"])
def test_bad_weights_are_refused(text):
    with pytest.raises(InputError, match="`rubrics`"):
        RubricChoice(rubrics=text).load()
