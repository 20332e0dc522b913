import json

import pytest
from prometheus_eval import prompts

from prometheus_reward import InputError, Rubric
from prometheus_reward.prompts import PUBLISHED

SCORES = ["No", "1.50", "Some", "Most", "All"]
EXPECTED = Rubric("Is it kind?", SCORES)
MAPPING = {"criteria": "Is it kind?"} | {f"score{i}_description": text for i, text in enumerate(SCORES, 1)}


@pytest.mark.parametrize("name", ["helpfulness", "harmlessness", "honesty", "factual_validity", "reasoning"])
def test_stock_rubrics_are_the_makers(name):
    assert PUBLISHED.grading.rubric_text(Rubric.load(name)) == prompts.load_rubric(name, "absolute")
    assert PUBLISHED.comparing.rubric_text(Rubric.load(name)) == prompts.load_rubric(name, "relative")


def test_every_form_gives_the_same_rubric(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(MAPPING), encoding="utf-8-sig")
    scores = "".join(f"  {grade}: {text}\r\n" for grade, text in enumerate(SCORES, 1))
    (tmp_path / "r.YAML").write_text(f"Criteria: Is it kind?\r\nscores:\r\n{scores}", encoding="utf-16")
    for form in (
        MAPPING,
        json.dumps(MAPPING),
        PUBLISHED.grading.rubric_text(EXPECTED),
        tmp_path / "r.json",
        str(tmp_path / "r.YAML"),
    ):
        assert Rubric.load(form) == EXPECTED
    assert PUBLISHED.grading.rubric_text(Rubric.load("Is it kind?")) == "[Is it kind?]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("helpfullness", "Did you mean 'helpfulness'"),
        ("factual validty", "Did you mean"),
        ("My Rubrics/tone.txt", "looks like a file"),
        ("rubrics/höflich", "looks like a file"),
        ("kindness", "Unknown rubric"),
        ("my rubrics/tone.yaml", "Can't read"),
        ({"criteria": "Kind?", "score1_description": "No"}, "five descriptions"),
        ({"criterion": "Kind?"}, "Unknown rubric keys"),
        ("", "Unknown rubric"),
    ],
)
def test_a_slip_is_never_taken_for_rubric_text(source, message):
    with pytest.raises(InputError, match=message):
        Rubric.load(source)


def test_a_dataset_cannot_name_a_file():
    with pytest.raises(InputError, match="can't name a file"):
        Rubric.load("configs/rubrics/warmth.yaml", files=False)
