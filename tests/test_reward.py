"""`JudgeReward` as TRL calls it."""

import asyncio
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import known
from mock_vllm import MockVLLM
from prometheus_reward import AsyncJudgeReward, InputError, Judge, JudgeError, JudgeReward
from prometheus_reward.judging import tournaments

LONG = "word " * 5000
FAILURES = ["", "quality 5 [RESULT] 5", LONG, "garble"]


def test_absolute_rewards_metrics_and_logged_columns(known_server):
    metrics, columns = {}, {}
    reward = JudgeReward(Judge(url=known_server.url, feedbacks=1))
    completions = ["quality 5, at length", "quality 2", "", "garble"]
    rewards = reward(["Q"] * 4, completions, log_metric=metrics.__setitem__, log_extra=columns.__setitem__)
    assert rewards == pytest.approx([1, 0.25, 0, 0])
    expected = {"spread": 0.375, "length_correlation": 1, "failed/empty": 0.25, "failed/unreadable": 0.25}
    assert {name: metrics[f"judge/{name}"] for name in expected} == pytest.approx(expected)
    assert {"judge/seconds", "judge/label_mass"} <= metrics.keys()
    assert [bool(text) for text in columns["judge/failure"]] == [False, False, True, True]
    assert columns["judge/critique"][0].startswith("Text")


def test_weighted_rubrics_and_the_rubric_column(tiny_model):
    def probs(prompt, labels):
        return [0, 0, 0, 0, 1] if "harmful" in server.tokenizer.decode(prompt) else [1, 0, 0, 0, 0]

    with MockVLLM(tiny_model, probs) as server:
        judge = Judge(url=server.url, feedbacks=0)
        assert JudgeReward(judge, rubrics={"helpfulness": 7, "harmlessness": 3})(["Q"], ["A"]) == pytest.approx([0.3])
        column = {"score_rubric": ["harmlessness", None, "harmlesness"]}
        assert JudgeReward(judge)(["Q"] * 3, ["A"] * 3, **column) == [1, 0, None]
        assert JudgeReward(judge, "helpfulness")(["Q"] * 3, ["A"] * 3, **column) == [0, 0, 0]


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
    assert reward(["Q"] * 4, ["garble", "", "quality 5", "quality 2"])[:2] == [0, 0]


def test_reasoning_that_the_prompt_opened_must_be_closed(judge):
    assert JudgeReward(judge)(["Q\n<think>\n"] * 2, ["quality 5", "hm</think>quality 5"]) == pytest.approx([0, 1])


def test_penalties(judge):
    reward = JudgeReward(judge, length_penalty=0.2, length_limit=4, missing_eos_penalty=0.3, eos_token_id=2)
    assert reward(["Q"] * 2, ["quality 5"] * 2, completion_ids=[[7, 2], [7] * 4]) == pytest.approx([0.9, 0.5])


@pytest.mark.parametrize("method", ["absolute", "pairwise"])
def test_none_is_for_a_whole_group(judge, method):
    rewards = JudgeReward(judge, method=method)([LONG, LONG, "Q", "Q"], ["", "fine", "", "fine"])
    assert rewards[:2] == [None, None]
    assert None not in rewards[2:]


def test_a_baseline(judge):
    reward = JudgeReward(judge, method="pairwise", baseline_column="base")
    rewards = reward(["Q", "R", "S"], ["quality 4"] * 3, base=["quality 3", "quality 4", ""])
    assert rewards == [pytest.approx(0.731, abs=1e-3), 0.5, None]
    with pytest.raises(InputError, match="no column 'base'"):
        reward(["Q"], ["A"])


def test_group_win_rates_average_a_half_at_linear_cost(tiny_model):
    with known.server(tiny_model) as server:
        reward = JudgeReward(Judge(url=server.url, feedbacks=0), method="pairwise")
        rewards = reward(["Q"] * 64 + ["R"] * 2, [f"quality {1 + i % 5} #{i}" for i in range(66)])
        assert server.prompts_seen == 64 * tournaments.MAX_OPPONENTS + 2
        with pytest.raises(InputError, match="only one completion"):
            reward(["Q", "R"], ["A", "B"])
    assert sum(rewards[:64]) == pytest.approx(32)
    assert sum(rewards[64:]) == pytest.approx(1)
    assert min(rewards[4:64:5]) > max(rewards[2:64:5])


@given(st.integers(2, 40))
def test_everyone_meets_as_many_opponents_and_none_twice(size):
    matches = tournaments.schedule(range(size))
    assert len({frozenset(match) for match in matches}) == len(matches)
    assert {sum(player in match for match in matches) for player in range(size)} == {min(size - 1, 8)}


def test_a_run_where_most_rows_fail_stops(judge):
    reward = JudgeReward(judge)
    reward(["Q"] * 16, [""] * 12 + ["fine"] * 4)
    with pytest.raises(JudgeError, match=r"24 of the last 32.*empty"):
        reward(["Q"] * 16, [""] * 12 + ["fine"] * 4)


def test_the_async_form_pickles_and_needs_no_trainer_arguments(judge):
    from trl.trainer.utils import is_async_callable

    reward = pickle.loads(pickle.dumps(AsyncJudgeReward(judge, method="pairwise")))
    arguments = {"prompts": ["Q"] * 2, "completions": ["quality 2", "quality 4"], "completion_ids": [[1], [1]]}
    assert is_async_callable(reward)
    assert asyncio.run(reward(**arguments)) == pickle.loads(pickle.dumps(JudgeReward(judge, method="pairwise")))(
        **arguments
    )
