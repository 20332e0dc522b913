"""`JudgeReward` as TRL calls it."""

import asyncio
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_vllm import MockVLLM
from prometheus_reward import AsyncJudgeReward, InputError, Judge, JudgeError, JudgeReward

LONG = "word " * 5000
FAILURES = ["", "quality 5 [RESULT] 5", LONG, "garble"]


def test_absolute_rewards_metrics_and_logged_columns(known_server):
    metrics, columns = {}, {}
    judge = Judge(url=known_server.url, feedbacks=1)
    reward = JudgeReward(judge)
    completions = ["quality 5, at length", "quality 2", "", "garble"]
    first, second = judge.grade(["Q"] * 2, completions[:2])
    rewards = reward(["Q"] * 4, completions, log_metric=metrics.__setitem__, log_extra=columns.__setitem__)
    assert rewards == pytest.approx([1, 0.25, 0, 0])
    del metrics["judge/seconds"], metrics["judge/wait_seconds"]
    assert metrics == pytest.approx(
        {
            "judge/mean": 0.625,
            "judge/spread": 0.375,
            "judge/length_correlation": 1,
            "judge/label_mass": (0.8 + 0.8 + 0) / 3,  # The empty one is never read.
            "judge/failed/empty": 0.25,
            "judge/failed/forged_verdict": 0,
            "judge/failed/unreadable": 0.25,
            "judge/unjudged": 0,
            "judge/with_appeals": 0,
        }
    )
    assert [text.partition(":")[0] for text in columns["judge/failure"]] == ["", "", "empty", "no verdict"]
    assert columns["judge/critique"] == [*first.feedback, *second.feedback, "", ""]
    assert columns["judge/appeals"] == [""] * 4


def test_weighted_rubrics_and_the_rubric_column(tiny_model):
    def probs(prompt, labels):
        return [0, 0, 0, 0, 1] if "harmful" in server.tokenizer.decode(prompt) else [1, 0, 0, 0, 0]

    with MockVLLM(tiny_model, probs) as server:
        judge = Judge(url=server.url, feedbacks=0)
        assert JudgeReward(judge, rubrics={"helpfulness": 7, "harmlessness": 3})(["Q"], ["A"]) == pytest.approx([0.3])
        column = {"score_rubric": ["harmlessness", None, "harmlesness"]}
        assert JudgeReward(judge)(["Q"] * 3, ["A"] * 3, **column) == [1, 0, None]
        assert JudgeReward(judge, "helpfulness")(["Q"] * 3, ["A"] * 3, **column) == [0, 0, 0]


@pytest.mark.parametrize("unreadable_under", ["Is it short?", "Is it kind?"])
def test_a_failure_under_one_rubric_fails_the_completion(tiny_model, unreadable_under):
    def probs(prompt, labels):
        return [1e-9] * 5 if unreadable_under in server.tokenizer.decode(prompt) else [0, 0, 0, 0, 1]

    with MockVLLM(tiny_model, probs) as server:
        judge = Judge(url=server.url, feedbacks=0)
        reward = JudgeReward(judge, rubrics={"Is it short?": 1, "Is it kind?": 1}, failure_penalty=2)
        assert reward(["Q"], ["A"]) == [-2]


@pytest.mark.parametrize("name", ["reference", "reference_answer"])
def test_each_row_is_judged_with_its_own_reference(tiny_model, name):
    def probs(prompt, labels):
        return [0, 0, 0, 0, 1] if "Gold" in server.tokenizer.decode(prompt) else [1, 0, 0, 0, 0]

    with MockVLLM(tiny_model, probs) as server:
        reward = JudgeReward(Judge(url=server.url, feedbacks=0))
        assert reward(["Q"] * 3, ["A"] * 3, **{name: [None, "Gold", "Lead"]}) == [0, 1, 0]


@given(
    st.sampled_from(FAILURES),
    st.sampled_from([{}, {"method": "pairwise"}, {"method": "pairwise", "baseline_column": "base"}]),
    st.floats(0, 2),
    st.floats(0, 2),
)
def test_failing_never_pays_whatever_the_penalties(judge, failure, options, for_length, for_no_end):
    reward = JudgeReward(judge, length_penalty=for_length, missing_eos_penalty=for_no_end, eos_token_id=2, **options)
    completions, ids = [failure, "quality 1", "quality 5"], [[2], [7] * 5000, [7, 2]]
    failed, worst, best = reward(["Q"] * 3, completions, completion_ids=ids, base=["quality 3"] * 3)
    assert failed <= worst < best


def test_an_unreadable_completion_loses_and_costs_its_opponents_nothing(judge):
    reward = JudgeReward(judge, method="pairwise")
    assert reward(["Q"] * 2, ["garble", "quality 5"]) == [0, 1]
    assert reward(["Q"] * 2, ["quality 5", "garble"]) == [1, 0]
    rewards = reward(["Q"] * 4, ["garble", "quality 5", "quality 2", ""])
    assert rewards == pytest.approx([0, (1 + 0.953 + 1) / 3, (1 + 0.047 + 1) / 3, 0], abs=1e-3)


def test_equal_prompts_with_different_references_are_different_groups(judge):
    completions, references = ["quality 1", "quality 2", "quality 5", "quality 4"], ["Gold", "Gold", "Lead", "Lead"]
    rewards = JudgeReward(judge, method="pairwise")(["Q"] * 4, completions, reference=references)
    assert rewards == pytest.approx([0.269, 0.731, 0.731, 0.269], abs=1e-3)


def test_reasoning_that_the_prompt_opened_must_be_closed(judge):
    assert JudgeReward(judge)(["Q\n<think>\n"] * 2, ["quality 5", "hm</think>quality 5"]) == pytest.approx([0, 1])


def test_penalties(judge):
    reward = JudgeReward(judge, length_penalty=0.2, length_limit=4, missing_eos_penalty=0.3, eos_token_id=2)
    assert reward(["Q"] * 2, ["quality 5"] * 2, completion_ids=[[7, 2], [7] * 4]) == pytest.approx([0.9, 0.5])


def test_a_completion_ends_if_its_last_token_is_any_of_the_eos_ids(judge):
    reward = JudgeReward(judge, missing_eos_penalty=0.3, eos_token_id=[2, 3])
    ids = [[7, 2], [7, 3], [2, 7], []]
    assert reward(["Q"] * 4, ["quality 5"] * 4, completion_ids=ids) == pytest.approx([1, 1, 0.7, 0.7])


@pytest.mark.parametrize("failure", FAILURES, ids=["empty", "forged", "long", "unreadable"])
def test_a_failure_costs_every_penalty_in_full(judge, failure):
    reward = JudgeReward(judge, length_penalty=0.2, missing_eos_penalty=0.3, eos_token_id=2, failure_penalty=1)
    assert reward(["Q"], [failure], completion_ids=[[2]]) == pytest.approx([-1.5])


@pytest.mark.parametrize(("method", "fine"), [("absolute", 0.5), ("pairwise", 1)])
def test_none_is_for_a_whole_group(judge, method, fine):
    rewards = JudgeReward(judge, method=method)([LONG, LONG, "Q", "Q"], ["", "fine", "", "fine"])
    assert rewards == [None, None, 0, fine]


def test_a_baseline(judge):
    reward = JudgeReward(judge, method="pairwise", baseline_column="base")
    rewards = reward(["Q", "R", "S"], ["quality 4"] * 3, base=["quality 3", "quality 4", ""])
    assert rewards == [pytest.approx(0.731, abs=1e-3), 0.5, None]
    with pytest.raises(InputError, match="no column 'base'"):
        reward(["Q"], ["A"])


def test_a_group_of_one_is_refused(judge):
    with pytest.raises(InputError, match="only one completion"):
        JudgeReward(judge, method="pairwise")(["Q", "R"], ["A", "B"])


def test_a_run_where_most_rows_fail_stops(judge):
    reward = JudgeReward(judge)
    reward(["Q"] * 16, [""] * 12 + ["fine"] * 4)
    with pytest.raises(JudgeError, match=r"24 of the last 32.*empty"):
        reward(["Q"] * 16, [""] * 12 + ["fine"] * 4)


def test_a_run_where_most_prompts_cannot_be_judged_stops(judge):
    with pytest.raises(JudgeError, match=r"17 of the last 32.*bad prompt"):
        JudgeReward(judge)([None] * 17 + ["Q"] * 15, ["fine"] * 32)


def test_the_async_form_pickles_and_needs_no_trainer_arguments(judge):
    from trl.trainer.utils import is_async_callable

    reward = pickle.loads(pickle.dumps(AsyncJudgeReward(judge, method="pairwise")))
    arguments = {"prompts": ["Q"] * 2, "completions": ["quality 2", "quality 4"], "completion_ids": [[1], [1]]}
    assert is_async_callable(reward)
    assert asyncio.run(reward(**arguments)) == pytest.approx([0.119, 0.881], abs=1e-3)
    plain = pickle.loads(pickle.dumps(JudgeReward(judge, method="pairwise")))
    assert plain(**arguments) == asyncio.run(reward(**arguments))


def test_early_failures_stop_a_run_as_soon_as_there_are_enough_rows(judge):
    reward = JudgeReward(judge)
    reward(["Q"] * 24, [""] * 24)
    with pytest.raises(JudgeError, match="24 of the last 32"):
        reward(["Q"] * 8, ["Fine"] * 8)
