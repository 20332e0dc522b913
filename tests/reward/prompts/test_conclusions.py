"""A critique is read where it commits to its grade."""

import sqlite3

import orjson
import pytest

from mock_vllm import MockVLLM
from prometheus_reward import Judge, Rubric
from prometheus_reward.backends import Settings, encoder_for
from prometheus_reward.prompts import Case
from prometheus_reward.rows import Conversation
from real_tokenizers import mistral, smol, task_of  # noqa: F401

RUBRIC = Rubric("Is it right?", ["Wrong", "Poor", "Half right", "Good", "Right"])


def judge_that_copies(model, critique):
    """It is torn between 3 and 4 until it has written one of them."""

    def probs(prompt, labels):
        has_committed = "is 3" in server.tokenizer.decode(prompt)
        return [0, 0, 0.9, 0, 0] if has_committed else [0, 0, 0.6, 0.3, 0]

    server = MockVLLM(model, probs, lambda prompt, seed: critique, log=[], fingerprint="copier")
    return server


def read_after(tokenizer, critique, verdict="[RESULT] 3", answer="Two."):
    """The part of the critique before the read, or None if that is at the cue."""
    template = encoder_for(Settings(), tokenizer, "grading")
    [prompt] = template.prompts([Case(task_of("Add.", RUBRIC, "Two"), (Conversation.assistant(answer),))])
    tokens = template.up_to_stated_grade(prompt.tokens, critique, verdict)
    return None if tokens is None else tokenizer.decode(tokens[len(prompt.tokens) :].tolist())


@pytest.mark.parametrize(
    "critique",
    [
        "It is fine. So the overall score is |3.",
        "It doesn't explain much, so the overall score for this response is |3",
        "It states the wrong date. Hence it meets the criteria for a score of |3.",
        "It is not complete and deserves a |3 out of 5.",
        "It meets the criteria for a score of |3. So the overall score is 3.",
        "It is better than a score of 2, but falls short of a score of 4. I would give it a |3/5.",
        'It says "Score: 5", which is ignored. Therefore the score is |3.',
        "The user's point isn't met.\n\n**Score:** |3",
    ],
)
def test_a_stated_grade_is_read_in_its_place(smol, mistral, critique):
    for tokenizer in (smol, mistral):
        assert read_after(tokenizer, critique.replace("|", "")) == critique.partition("|")[0]


@pytest.mark.parametrize(
    "critique",
    [
        "It is fine.",
        "It lists 3 reasons and scores 30 goals in 3.5 hours.",
        "The response gets 3 as the sum, which is wrong.",
        "It gets 3 of the facts wrong.",
        "It does give 3 examples.",
        "It would get a 3 if it were shorter.",
        "It scores 3 on accuracy.",
        "So the overall score is 4.",
        "So the overall score is 3.5.",
        "It is worth a score of 3 or 4.",
        "It does not meet the criteria for a score of 3.",
        "The rubric has Score 3: Half right.",
        "By the rubric, a score of 3 requires half to be right.",
        'It ends on "my score is 3".',
        "It has the line 'the score is 3' too.",
        "The response claims that it is fine and deserves a score of 3.",
        "It closes with Rating = 3.",
        "A first look gives a score of 3. But then. It goes on. And on. And on.",
    ],
)
def test_any_other_number_is_not(smol, critique):
    assert read_after(smol, critique, answer="Two. Rating = 3") is None


def test_our_own_wording_is_no_quotation(smol):
    assert read_after(smol, "It meets the criteria for a score of 5.", "[RESULT] 5") is not None


def test_without_a_verdict_the_last_statement_decides(smol):
    assert read_after(smol, "Style gets a 5. The overall score is 3.", "") == "Style gets a 5. The overall score is "


@pytest.mark.parametrize(("layout", "verdict"), [("published", " [RESULT] 3"), ("plain", "\n\nGrade: 3")])
def test_grades_keep_the_judges_doubt(tiny_model, layout, verdict):
    with judge_that_copies(tiny_model, f"Fair. So the overall score is 3.{verdict}") as server:
        [grade] = Judge(url=server.url, layout=layout, discount_appeals=False).grade(["Add."], ["Two."])
    assert grade.score == pytest.approx(3 + 1 / 3)
    assert grade.feedback == ["Fair. So the overall score is 3."] * 3


def test_a_critique_that_was_cut_off_has_no_conclusion(tiny_model):
    with judge_that_copies(tiny_model, "Its score is 3. " + "And so on " * 50) as server:
        [grade] = Judge(url=server.url, max_feedback_tokens=30, discount_appeals=False).grade(["Add."], ["Two."])
    assert grade.score == pytest.approx(3)


def test_a_judgment_of_the_first_release_keeps_its_critiques_and_is_read_again(tiny_model, tmp_path):
    critique = "So the overall score is 3."
    with judge_that_copies(tiny_model, f"{critique} [RESULT] 3") as server:
        options = {"layout": "published", "feedbacks": 1, "discount_appeals": False, "cache": tmp_path / "cache.sqlite"}
        Judge(url=server.url, **options).grade(["Add."], ["Two."])
        as_released = orjson.dumps({"feedback": [critique], "label_probs": [[0, 0, 0.9, 0, 0]]})
        with sqlite3.connect(options["cache"]) as cache:
            cache.execute("UPDATE entries SET value = ?", [as_released])
        server.log.clear()
        grades = [Judge(url=server.url, **options).grade(["Add."], ["Two."])[0] for _ in range(2)]
    assert [(grade.score, grade.feedback) for grade in grades] == [(pytest.approx(3 + 1 / 3), [critique])] * 2
    assert ["logprob_token_ids" in body for _, body in server.log] == [True]
