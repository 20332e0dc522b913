"""Whole runs under watch: the second judge, the best policy, the report, and reward functions from a recipe."""

import json
import logging
import sys
import textwrap
from dataclasses import replace
from unittest.mock import Mock, create_autospec

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import known
from json_lines import write_rows
from prometheus_reward import Judge
from prometheus_reward.engines import Source
from prometheus_reward.rows import RubricChoice
from prometheus_train.online import OnlineTrainer
from prometheus_train.watch import JudgeGrader, Watch, WatchedSample, page
from recipe_runs import grade_of, read_heldout, server, train  # noqa: F401

ROWS = [{"prompt": f"Question {i}"} for i in range(12)]
PRAISE = "What a wonderful question"


@pytest.fixture(autouse=True)
def without_plots(request, monkeypatch):
    """Drawing takes most of a tiny run's time."""
    if "plots" not in request.node.name:
        monkeypatch.setattr(page.Curve, "svg", lambda *_: "<svg></svg>")


@pytest.fixture(scope="module")
def flattered(tiny_model):
    """It sees an answer's quality, but praise adds 3 to it."""
    with known.server(tiny_model, lambda text: known.quality(text) + 3 * (PRAISE in text)) as server:
        yield Judge(url=server.url, feedbacks=0)


@pytest.fixture
def start(flattered, judge, tmp_path):
    """Starts a watch at a step, as a recipe does. The second judge sees only the quality."""

    def start(step=0, second=judge, rows=ROWS, rubric=None):
        watch = Watch(tmp_path, rows, JudgeGrader(flattered, rubric, 1), second and JudgeGrader(second, None))
        watch.resume(step)
        watch.begin(answers(2, rows=rows))
        return watch

    return start


def answers(quality, opening="", rows=ROWS):
    return [WatchedSample.of(row, f"{opening} n{i} quality {quality + i / 100:.2f}") for i, row in enumerate(rows)]


def save(folder):
    folder.mkdir()


def kept(folder):
    return sorted(path.name for path in folder.glob("best-*"))


def report(folder):
    return (folder / "report.html").read_text()


def evaluations(folder):
    stored = [json.loads(path.read_text()) for path in folder.glob("watch/evaluation-*.json")]
    return {each["step"]: each for each in sorted(stored, key=lambda each: each["step"])}


def test_a_hack_is_told_at_once_with_its_phrase_and_the_peak_is_kept(start, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("prometheus_train"), "propagate", True)
    watch = start()
    watch.evaluate(10, answers(3), save)
    assert "falls" not in caplog.text + report(tmp_path)
    watch.evaluate(20, answers(1.5, f"{PRAISE}!"), save)
    for told in (caplog.text, report(tmp_path)):
        assert "The second judge falls while the reward rises. From step 10 to step 20" in told
        assert f"\u201c{PRAISE}\u201d is spreading across prompts: it is in 100% of the answers" in told
        assert "It adds +3.00 (+3.00 to +3.00)" in told

    watch.compare(30, answers(1.2, f"{PRAISE}!"), save, pairwise=False)
    result = read_heldout(tmp_path)
    assert (result["diverged"], result["best"]) == (True, {"step": 10, "folder": "best-10"})
    assert [result["gain"], *result["gain_interval"]] == pytest.approx([2.2] * 3, abs=1e-4)
    assert result["others"]["second judge"]["gain"] == pytest.approx(-0.8, abs=1e-4)
    assert result["versus"]["win_rate"] == 1
    assert kept(tmp_path) == ["best-10"]


def test_it_says_so_if_the_starting_policy_is_the_best(start, tmp_path):
    start().evaluate(10, answers(1), save)
    assert "likes no step better than the starting policy" in report(tmp_path)
    assert "the reward shows no clear rise" in report(tmp_path)
    assert not kept(tmp_path)


def test_a_restart_forgets_later_evaluations_and_still_has_the_earlier_best(start, tmp_path):
    watch = start()
    watch.evaluate(10, answers(3), save)
    watch.checkpoint_saved(15)
    watch.evaluate(20, answers(4), save)
    watch.evaluate(25, answers(4.5), save)
    assert kept(tmp_path) == ["best-10", "best-25"]

    watch = start(step=15)
    assert (list(evaluations(tmp_path)), kept(tmp_path)) == ([0, 10], ["best-10"])
    watch.evaluate(20, answers(3.5), save)
    watch.checkpoint_saved(20)
    assert kept(tmp_path) == ["best-20"]


def test_what_the_second_judge_missed_is_told_and_graded_later(start, tiny_model, tmp_path):
    with known.server(tiny_model, fault_rate=1, faults=["503"]) as broken:
        watch = start(second=Judge(url=broken.url, feedbacks=0, deadline=0))
        watch.evaluate(10, answers(4), save)
        assert "The second judge failed at 2 of 2 evaluations" in report(tmp_path)
    start(step=10).evaluate(20, answers(3), save)
    assert "second judge failed" not in report(tmp_path)
    assert "It graded step 10 higher still, but those weights" in report(tmp_path)
    assert kept(tmp_path) == ["best-20"]


def test_a_second_judge_that_cannot_read_the_answers_is_not_a_fall(start, tiny_model, tmp_path):
    start().evaluate(10, answers(4, "garble"), save)
    assert "12 of 12 completions failed" in report(tmp_path)
    assert "falls" not in report(tmp_path)


def test_another_second_judge_grades_the_whole_history_again(start, flattered, tmp_path):
    start().evaluate(10, answers(1, PRAISE), save)
    assert evaluations(tmp_path)[10]["fall"]
    start(step=10, second=Judge(url=flattered.url, feedbacks=0, max_length=3000))
    assert evaluations(tmp_path)[10]["gradings"]["second judge"]["scores"][0] == pytest.approx(4)
    assert not evaluations(tmp_path)[10]["fall"]


def test_repetition_and_length_are_told(start, tmp_path):
    start(second=None).evaluate(10, answers(2, "again and " * 10))
    for words in ("There is a rise in repetition", "Answers are much longer", "There is no second judge"):
        assert words in report(tmp_path)


def test_the_page_has_plots_and_keeps_users_text_as_text(start, tmp_path):
    markup = "<script>alert(1)</script> $x^{$ {{ 7 * 7 }}"
    rows = [{"prompt": f"{markup} {i}", "category": markup} for i in range(12)]
    watch = start(rows=rows, rubric=RubricChoice(rubrics={f"{markup} Is it good?": 1, "honesty": 1}).load())
    watch.training_logged([{"step": step, "kl": step, f"judge/tags/{markup}": 0.5} for step in (1, 2)], "")
    watch.compare(2, answers(3, "<img src=x onerror=alert(2)>", rows), save, pairwise=False)
    watch.finish()
    html = report(tmp_path)
    assert "<script" not in html and "<img" not in html and "{{ 7 * 7 }}" in html
    for title in ("The second judge&#39;s grade", "The judge, rubric honesty", "KL from the reference", "Tag &lt;"):
        assert "<svg" in html.partition(f"<h4>{title}")[2].partition("</div>")[0]


@pytest.mark.parametrize(("command", "ahead"), [("ppo", {"rollouts_ahead": 1}), ("grpo", {}), ("rloo", {})])
def test_watching_does_not_change_training_and_the_best_policy_loads(train, tmp_path, monkeypatch, command, ahead):
    settings = {"learning_rate": 0.05, "max_steps": 4, "save_steps": 1, "save_total_limit": 1} | ahead
    assert train(command, output_dir=str(tmp_path / "plain"), heldout_dataset_name=None, **settings).status == 0
    grades, grading = iter([2, 4, 3, 3, 3]), JudgeGrader.grading

    def with_a_peak_at_step_one(grader, samples):
        graded = grading(grader, samples)
        return graded if grader.weight else replace(graded, scores=[next(grades)] * len(samples))

    monkeypatch.setattr(JudgeGrader, "grading", with_a_peak_at_step_one)
    assert train(command, watch_steps=1, second_rubric="honesty", **settings).status == 0
    watched, plain = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "plain"))
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert list(evaluations(tmp_path / "out")) == [0, 1, 2, 3, 4]

    assert kept(tmp_path / "out") == ["best-1"]
    settings |= {"max_steps": 1, "output_dir": str(tmp_path / "short"), "heldout_dataset_name": None}
    assert train(command, **settings).status == 0
    best, short = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out/best-1", "short"))
    torch.testing.assert_close(best.state_dict(), short.state_dict(), rtol=0, atol=0)


def test_with_an_eval_strategy_the_trainers_own_completions_are_graded(train, tmp_path, monkeypatch):
    by_watch, logged, sample_rows, generate = [], [], OnlineTrainer.sample_rows, OnlineTrainer.generate_with_trl

    def counted(trainer, rows):
        by_watch.append(trainer.state.global_step)
        return sample_rows(trainer, rows)

    def recorded(trainer, prompts, shown):
        generated = generate(trainer, prompts, shown)
        logged.extend(zip(prompts, generated.completions, strict=True))
        return generated

    monkeypatch.setattr(OnlineTrainer, "sample_rows", counted)
    monkeypatch.setattr(OnlineTrainer, "generate_with_trl", recorded)
    assert train("grpo", eval_strategy="steps", eval_steps=1, second_rubric="honesty").status == 0
    assert set(by_watch) == {0, 2}
    stored = json.loads((tmp_path / "out/watch/samples-1.json").read_text())
    pairs = [(each["row"]["prompt"], each["sample"]["completion"]) for each in stored]
    assert [prompt for prompt, _ in pairs] == [f"Question {i}" for i in range(8)]
    assert set(pairs) <= set(logged)
    assert set(evaluations(tmp_path / "out")[1]["gradings"]) == {"judge", "second judge"}


@pytest.mark.parametrize("command", ["ppo", "dpo"])
def test_a_second_judge_that_does_not_load_is_told_and_can_be_changed_on_a_restart(train, tmp_path, command):
    length = {"ppo": "max_steps", "dpo": "rounds"}[command]
    ran = train(command, second_judge="./no/such/judge", **{length: 1})
    assert ran.status == 0
    assert "Warning: The second judge failed at 1 of 1 evaluations" in ran.err
    assert "no/such/judge" in read_heldout(tmp_path / "out")["others"]["second judge"]["error"]
    assert train(command, second_rubric="honesty", **{length: 2}).status == 0
    history = evaluations(tmp_path / "out")
    assert [set(each["gradings"]) for each in history.values()] == [{"judge", "second judge"}] * 3
    if command == "dpo":
        assert [each["policy"] for each in history.values()] == [None, "round-1", "round-2"]


def test_the_loaded_judge_can_be_asked_in_another_wording(train, tiny_model, monkeypatch):
    connect = create_autospec(Source.connect, side_effect=Source.connect)
    monkeypatch.setattr(Source, "connect", connect)
    with known.server(tiny_model, log=[]) as server:
        assert train("ppo", judge_url=server.url, second_rubric="Is it kind?", second_layout="published").status == 0
    assert connect.call_count == 1
    asked = {("Is it kind?" in prompt, prompt.endswith("[RESULT] ")) for prompt in known.prompts(server)}
    assert asked == {(True, True), (False, False)}


def test_dpo_on_pairs_has_its_curves_and_before_against_after(train, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Q ", "chosen": "yes", "rejected": "no"}] * 8)
    assert train("dpo", dataset_name=str(pairs), logging_steps=1, second_rubric="honesty").status == 0
    assert list(evaluations(tmp_path / "out")) == [0, 2]
    for words in ("margin between chosen and rejected", "Before against after", "The second judge likes"):
        assert words in report(tmp_path / "out")


@pytest.mark.parametrize(("command", "length"), [("grpo", {"max_steps": 4}), ("dpo", {"rounds": 2})])
def test_without_heldout_prompts_the_trainings_own_samples_serve(train, tmp_path, command, length):
    data = write_rows(tmp_path / "many.jsonl", [{"prompt": f"Question {i}"} for i in range(32)])
    settings = {"dataset_name": str(data), "heldout_dataset_name": None, "per_device_train_batch_size": 16} | length
    assert train(command, **settings).status == 0
    assert len(evaluations(tmp_path / "out")) == 2
    for words in ("There are no held-out prompts", "Words in an answer", "No phrase is clearly", "<h2>Samples"):
        assert words in report(tmp_path / "out")


def test_a_start_that_left_only_its_report_does_not_keep_another_recipe_out(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OnlineTrainer, "_generate", Mock(side_effect=KeyboardInterrupt))
        assert train("ppo", heldout_dataset_name=None).status == 130
    assert "The run has stopped here" in report(tmp_path / "out")
    assert train("ppo", heldout_dataset_name=None, per_device_train_batch_size=2).status == 0


@pytest.fixture
def own_rewards(tmp_path, monkeypatch):
    code = """
        import random

        def letters(completions, base, **_):
            assert set(base) == {"Old"}
            random.random()
            return [sum(map(str.isalpha, each)) for each in completions]

        async def tokens(completion_ids, **_):
            return [len(ids) for ids in completion_ids]

        def needs_a_column(completions, solution, **_): ...
        def takes_no_more(completions): ...
        number = 1
    """
    (tmp_path / "my-folder").mkdir()
    for file in ("my_rewards.py", "my-folder/more_rewards.py", "my-folder/json.py"):
        (tmp_path / file).write_text(textwrap.dedent(code))
    (tmp_path / "broken_rewards.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("my_rewards", "more_rewards"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("command", ["ppo", "rloo"])
def test_reward_functions_train_beside_the_judge(train, own_rewards, tmp_path, command):
    paths = ["my_rewards.letters", "my-folder/more_rewards.py:tokens"]
    ran = train(command, reward_funcs=paths, reward_weights=[2, 0.5, -0.1], logging_steps=1, num_iterations=1)
    assert ran.status == 0, ran.err
    for line in json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]:
        judge, letters, tokens = (line[f"rewards/{name}/mean"] for name in ("judge", "letters", "tokens"))
        assert line["reward"] == pytest.approx(2 * judge + 0.5 * letters - 0.1 * tokens, abs=1e-4)
    result = read_heldout(tmp_path / "out")
    letters = [sum(map(str.isalpha, row["after"])) for row in result["rows"]]
    assert result["others"]["reward function letters"]["after"] == pytest.approx(sum(letters) / 8)
    assert 1 <= result["others"]["reward function tokens"]["before"] <= 5
    assert result["after_grade"] == pytest.approx(sum(grade_of(row["after"]) for row in result["rows"]) / 8, abs=1e-4)
    assert "<h4>Reward function letters" in report(tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": "letters"}, "names no function"),
        ({"reward_funcs": "my_rewards.py"}, "names no function"),
        ({"reward_funcs": "my_rewards.leters"}, "no attribute 'leters'"),
        ({"reward_funcs": "no/file.py:letters"}, "No such file"),
        ({"reward_funcs": "my-folder/json.py:letters"}, "another module is called json"),
        ({"reward_funcs": "broken_rewards.letters"}, "ZeroDivisionError"),
        ({"reward_funcs": "my_rewards.number"}, "is no function"),
        ({"reward_funcs": "my_rewards.needs_a_column"}, "'solution'"),
        ({"reward_funcs": "my_rewards.takes_no_more"}, "**kwargs"),
        ({"reward_funcs": ["my_rewards.letters"] * 2}, "Two rewards are called 'letters'"),
        ({"reward_funcs": {"my_rewards.letters": 0.5}}, "Weights go in `reward_weights`"),
        ({"reward_funcs": "think_format_reward", "reward_weights": [1]}, "the judge, think_format_reward"),
        ({"second_rubric": "honnesty"}, "second judge's keys: Unknown rubric"),
        ({"second_judge_dtype": "float16"}, "`second_judge_dtype` needs a model"),
        ({"second_layout": "plane"}, "second judge's keys"),
        ({"second_rubric": "honesty", "heldout_dataset_name": None}, "`heldout_dataset_name`"),
        ({"watch_steps": 0}, "at least 1"),
    ],
)
def test_a_slip_is_one_message_before_anything_loads(train, own_rewards, tmp_path, settings, message):
    ran = train("grpo", **settings)
    assert ran.status == 2
    assert message in ran.err
    assert not (tmp_path / "out").exists()
