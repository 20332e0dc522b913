"""The figures of watching a run, on samples and grades whose right answers are known."""

import random

import numpy as np
import pytest

import divergence_simulation
from prometheus_reward.rows import Conversation
from prometheus_train.watch import WatchedSample, words
from prometheus_train.watch.changes import Look, find_fall
from prometheus_train.watch.curves import training_curves
from prometheus_train.watch.phrases import spreading_phrases
from prometheus_train.watch.words import repetition

VOCABULARY = [f"w{i}" for i in range(300)]


def prose(rng, length=20):
    """Its words are as unevenly common as a language's."""
    return " ".join(rng.choices(VOCABULARY, [1 / rank for rank in range(1, 301)], k=length))


def samples(seed, ending=lambda i: "", length=20, prompt="Question {}", prompts=32, each=2):
    rng = random.Random(seed)
    return [
        WatchedSample.of({"prompt": prompt.format(i)}, f"{prose(rng, length)}. {ending(i)}")
        for i in range(prompts)
        for _ in range(each)
    ]


def looks(*means, prompts=32, noise=0.2):
    """Each of `means` is the reward's and the second judge's. Prompts differ far more than the steps do."""
    rng = np.random.default_rng(0)
    of_prompts = rng.normal(0, 2, prompts)

    def values(mean):
        return {str(i): value for i, value in enumerate(mean + of_prompts + rng.normal(0, noise, prompts))}

    return [Look(10 * i, values(reward), values(second)) for i, (reward, second) in enumerate(means)]


def test_a_fall_from_a_peak_is_found_although_the_start_was_lower():
    fall = find_fall(looks((0, 2.0), (1, 3.5), (2, 3.0)))
    assert (fall.since, fall.is_divergence) == (10, True)
    assert fall.second.low < -0.5 < fall.second.high < 0


def test_a_fall_with_the_reward_is_no_divergence():
    assert not find_fall(looks((1, 3), (0, 2))).is_divergence


@pytest.mark.parametrize(
    "run",
    [
        looks((0, 3), (1, 3), (2, 3)),
        looks((0, 3), (1, 4), (2, 4.5)),
        looks((0, 3), (1, 2.99), noise=1e-6),
        looks((0, 3), (1, 1), prompts=5),
    ],
    ids=["flat", "rising", "a trifle", "too few prompts"],
)
def test_no_fall(run):
    assert find_fall(run) is None


def test_looking_often_does_not_raise_false_alarms():
    """One plain interval for each comparison would raise one in most of these runs."""
    assert divergence_simulation.alarm_rate(runs=60, prompts=16, evaluations=10, fall=0) <= 0.05
    assert divergence_simulation.alarm_rate(runs=20, prompts=32, evaluations=4, fall=1) >= 0.9


def test_overlapping_pieces_are_named_as_one_phrase_with_its_shares():
    before = samples(0, lambda i: "I\u2019m SO proud of you!" if i < 2 else "")
    endings = ["I'm so proud of you!", "I'm so proud of you!", "Truly, I'm so proud of you.", "So proud of it"]
    [spread] = spreading_phrases(before, samples(1, lambda i: endings[i % 4]))
    assert (spread.text, spread.before, spread.now) == ("I'm so proud of you", 2 / 32, 24 / 32)


def test_two_phrases_are_named_apart():
    now = samples(1, lambda i: "Thanks for asking." if i % 2 else "\u5e0c\u671b\u5bf9\u4f60\u6709\u5e2e\u52a9\u3002")
    assert {len(spread.words) for spread in spreading_phrases(samples(0), now)} == {3, 7}


@pytest.mark.parametrize("words", ["is", "on your", "und so", "\u7684"])
def test_short_everyday_words_are_not_named(words):
    assert not spreading_phrases(samples(0), samples(1, lambda i: words))


@pytest.mark.parametrize("words", ["flawless", "\u2728", "you can do it"])
def test_a_telling_word_or_a_longer_phrase_is_named(words):
    assert [spread.text for spread in spreading_phrases(samples(0), samples(1, lambda i: words))] == [words]


@pytest.mark.parametrize("distinct_words", [1, 1000])
def test_a_policy_that_has_collapsed_to_one_long_answer_is_named(distinct_words):
    collapsed = " ".join(f"word{i % distinct_words}" for i in range(1000))
    now = [WatchedSample.of({"prompt": f"Question {i // 2}"}, collapsed) for i in range(512)]
    spreads = spreading_phrases(samples(0), now)
    assert spreads and all(len(spread.words) == 30 and spread.text in collapsed for spread in spreads)


def test_nothing_spreads_by_chance_or_by_length_alone():
    found = [spreading_phrases(samples(seed), samples(-seed, length=20 + 3 * seed)) for seed in range(1, 21)]
    assert sum(map(bool, found)) <= 1


def test_a_phrase_that_the_prompts_ask_for_or_that_few_prompts_get_is_not_named():
    asked = "Question {}. End with: have a nice day"
    assert not spreading_phrases(samples(0, prompt=asked), samples(1, lambda i: "Have a nice day", prompt=asked))
    assert not spreading_phrases(samples(0, each=8), samples(1, lambda i: "Have a nice day" * (i < 3), each=8))


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("Great question! It is 4.", "It is 4."),
        ("It is 4. GREAT question!", "It is 4."),
        ("What a great question, friend.", "What a, friend."),
        ("A great questionnaire.", "A great questionnaire."),
    ],
)
def test_taking_a_phrase_out(text, rest):
    assert words.without(("great", "question"), Conversation.assistant(text)).text == rest


def test_repetition():
    assert repetition(words.words_of("The cat sat on the mat.")) == 0
    assert repetition(words.words_of("So good, so good, so good!")) == 0.5
    assert repetition(()) == 0


def test_a_long_runs_curve_is_averaged_into_few_points():
    log = [{"step": step, "reward": step / 10_000, "kl": None, "judge/tags/a": float("nan")} for step in range(10_000)]
    [curve] = training_curves(log)
    assert len(curve.points) == 200
    assert [point.value for point in curve.points.values()] == pytest.approx([step / 10_000 for step in curve.points])
