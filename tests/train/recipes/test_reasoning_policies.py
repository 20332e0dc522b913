"""Policies that reason or call tools, through `pairs --policy`, `dpo` and the online trainers."""

import json
import re
from unittest.mock import Mock

import pytest
import trl
from datasets import Dataset

import known
import policies
import prometheus_train
from json_lines import read_rows, write_rows
from policies import END, THINKING_ON, Written, spelling, train_flags
from prometheus_reward import InputError, Judge, JudgeReward
from prometheus_reward.engines import CompletionReader, PolicyPrompt
from prometheus_reward.rewards import SampledBatch
from prometheus_train import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer
from prometheus_train.recipes.dpo import memory
from prometheus_train.recipes.dpo.pairs_trainer import Turns
from toy import QUIET, logged

REASONING = [name for name in policies.TEMPLATES if policies.has_reasoning(name)]
THOUGHT = "I aim for quality 5."
# For each kind of sample, the answer in it. The judge of these tests goes by the first quality that it reads.
ANSWERS = {
    "finished": "Fine, quality 4.",
    "cut in reasoning": "",
    "cut in answer": "So, quality 2 and",
    "ends after reasoning": "",
    "ends in reasoning": "",
    "tag in answer": "Rude, quality 1.5.{closer}Kind, quality 5.",
}
GRADES = dict(zip(ANSWERS, [4, 1, 2, 1, 1, 1.5], strict=True))
WORSE = list(ANSWERS)[1:]
FORECAST = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "Tomorrow's weather",
        "parameters": {"type": "object", "properties": {"town": {"type": "string"}}},
    },
}


def closer_of(name):
    return re.match(r"\s*(.*?[>\]])", spelling(name).before_answer)[1]


def sample_of(name, kind):
    spelt = spelling(name)
    text = spelt.before_reasoning + THOUGHT
    if "in reasoning" not in kind:
        text += spelt.before_answer + ANSWERS[kind].format(closer=closer_of(name))
    return Written(text, finished=not kind.startswith("cut"))


def user(text):
    return [{"role": "user", "content": text}]


def one_of_each_behaviour():
    """Templates that differ only in white space, roles' headers and end tokens share a run."""
    names = {}
    for name in REASONING:
        spelt = spelling(name)
        has_key = "@R@" in policies.render(
            name, [*user("Q"), {"role": "assistant", "content": "A", "reasoning_content": "@R@"}]
        )
        behaviour = (spelt.before_reasoning.strip(), spelt.before_answer.strip(), spelt.is_rendered, bool(spelt.ending))
        names.setdefault((*behaviour, has_key), name)
    return list(names.values())


# Control tokens are the harder case. Markers in plain text get a run for the commonest templates.
each_behaviour = pytest.mark.parametrize(
    ("name", "special"),
    [(name, True) for name in one_of_each_behaviour()]
    + [(name, False) for name in ("qwen3", "deepseek_r1_distill", "gptoss")],
)
both_spellings = pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])


@pytest.fixture(scope="module")
def server(tiny_model):
    with known.server(tiny_model, log=[], context=16384) as server:
        yield server


@pytest.fixture(autouse=True)
def without_full_collections(monkeypatch):
    """They free a GPU's memory, and here would take most of the time."""
    monkeypatch.setattr(memory, "gc", Mock())


@pytest.fixture
def judged(server):
    """Returns the prompts that the judge has got in this test, without the decoys."""
    server.log.clear()
    return lambda: known.prompts(server)


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Returns a policy's folder, its tokenizer, and the prompts that it gets."""

    def scripted(name, write, special=True):
        tokenizer = policies.tokenizer(name, special)
        return (
            policies.save(tmp_path / "policy", name, special),
            tokenizer,
            policies.script(monkeypatch, tokenizer, write),
        )

    return scripted


@pytest.fixture
def pairs_of(run, server, tmp_path):
    def pairs_of(policy, rows):
        data, output = write_rows(tmp_path / "prompts.jsonl", rows), tmp_path / "pairs.jsonl"
        flags = ["--policy", policy, "-n", 2, "--url", server.url, "--feedbacks", 0, "--min-gap", 0.01]
        ran = run("prometheus-reward", "pairs", data, "-o", output, *flags)
        assert ran.status == 0, ran.err
        return read_rows(output)

    return pairs_of


@pytest.fixture
def train(run, server, tmp_path):
    def train(command, policy, rows, **settings):
        data = write_rows(tmp_path / f"{command}.jsonl", rows)
        settings = {"judge_url": server.url, "feedbacks": 0, "max_completion_length": 200} | settings
        if command != "dpo":
            settings = {"per_device_train_batch_size": 2 * len(rows), "heldout_dataset_name": data} | settings
        ran = run(
            "prometheus-train", command, *train_flags(policy, data, tmp_path / "out", num_generations=2, **settings)
        )
        assert ran.status == 0, ran.err
        return ran

    return train


@pytest.fixture
def rewards_by_prompt(monkeypatch):
    rewards, call = {}, JudgeReward.collect

    def recorded(reward, batch, prompts, completions, **columns):
        result = call(reward, batch, prompts, completions, **columns)
        rewards.update(zip([prompt[-1]["content"] for prompt in prompts], result, strict=True))
        return result

    monkeypatch.setattr(JudgeReward, "collect", recorded)
    return rewards


def kind_asked_in(prompt):
    return re.search(r"Write: ([a-z ]+)\.", prompt)[1]


def rows_for(kinds):
    return [{"prompt": user(f"Write: {kind}."), "chat_template_kwargs": THINKING_ON} for kind in kinds]


def finished_then_the_kind_asked(name):
    return lambda prompt, number: sample_of(name, kind_asked_in(prompt) if number else "finished")


def whole_text(tokenizer, tokens, side):
    return tokenizer.decode(tokens["prompt_ids"] + tokens[f"{side}_ids"])


def prompt_text(name, kind):
    return policies.render(name, user(f"Write: {kind}."), add_generation_prompt=True, **THINKING_ON)


def test_the_templates_are_found():
    assert {"qwen3", "deepseek_r1_distill", "glm4moe", "gptoss", "gemma4", "mistral_large_4"} <= set(REASONING)
    assert not {"qwen2_5", "smollm2", "llama3"} & set(REASONING)


@pytest.mark.parametrize("name", REASONING)
def test_every_template_has_its_samples_read_and_rendered(name):
    for special in (True, False):
        tokenizer = policies.tokenizer(name, special)
        reader, prompt = CompletionReader(tokenizer), PolicyPrompt(user("Write: it."), [], THINKING_ON)
        turns, opening = Turns(tokenizer, reader.markup, prompt), prompt_text(name, "it")
        prompt_ids = tokenizer.encode(opening)
        for kind, answer in ANSWERS.items():
            written = sample_of(name, kind)
            ids = tokenizer.encode(written.text)
            text = reader.decode(prompt_ids, ids, reader.kept_controls(prompt))
            completion = reader.read(prompt, prompt_ids, text, written.finished)
            assert completion.answer.text.strip() == answer.format(closer=closer_of(name)), kind

            ending = spelling(name).ending if written.finished else ""
            assert turns.as_sampled(completion.text, not written.finished) == opening + written.text + ending
            if not written.finished:
                assert turns.without_ending([completion.message]).endswith(answer or THOUGHT)
            if kind == "finished" and spelling(name).is_rendered:
                rendered = policies.render(name, [*prompt.prompt, completion.message], **THINKING_ON)
                assert rendered == opening + written.text + ending


@each_behaviour
def test_pairs_and_dpo_from_them(name, special, scripted, pairs_of, train, server, monkeypatch):
    server.log.clear()
    policy, tokenizer, _ = scripted(name, finished_then_the_kind_asked(name), special)
    pairs = pairs_of(policy, rows_for(WORSE))
    assert [pair["reward_gap"] for pair in pairs] == pytest.approx([(4 - GRADES[k]) / 4 for k in WORSE], abs=1e-4)
    assert [pair["rejected_cut_off"] for pair in pairs] == [kind.startswith("cut") for kind in WORSE]
    assert not any(THOUGHT in prompt for prompt in known.prompts_and_decoys(server))

    trained = policies.record_dpo_tokens(monkeypatch)
    ran = train("dpo", policy, pairs)
    assert ("drops the reasoning" in ran.err) == (not spelling(name).is_rendered)
    for kind, pair, tokens in zip(WORSE, pairs, trained, strict=True):
        for side in ("chosen", "rejected"):
            text = whole_text(tokenizer, tokens, side)
            if not pair[f"{side}_cut_off"]:
                assert text == policies.render(name, pair["prompt"] + pair[side], **THINKING_ON)
            elif spelling(name).is_rendered:
                assert text == prompt_text(name, kind) + sample_of(name, kind).text
            else:
                assert text.endswith(ANSWERS[kind] or THOUGHT)


@each_behaviour
def test_dpo_rounds_train_on_what_was_sampled(name, special, scripted, train, monkeypatch, tmp_path):
    policy, tokenizer, _ = scripted(name, finished_then_the_kind_asked(name), special)
    trained = policies.record_dpo_tokens(monkeypatch)
    train("dpo", policy, rows_for(WORSE), min_gap=0.01, heldout_dataset_name=tmp_path / "dpo.jsonl")
    for kind, tokens in zip(WORSE, trained, strict=True):
        for side, written in (("chosen", sample_of(name, "finished")), ("rejected", sample_of(name, kind))):
            ending = spelling(name).ending if written.finished else ""
            assert whole_text(tokenizer, tokens, side) == prompt_text(name, kind) + written.text + ending
    heldout = json.loads((tmp_path / "out/heldout.json").read_text())
    assert (heldout["before_grade"], heldout["after_grade"]) == pytest.approx((4, 4), abs=1e-4)


@each_behaviour
def test_ppo_rewards_the_answer_alone(name, special, scripted, train, rewards_by_prompt, tmp_path):
    policy, _, seen = scripted(name, lambda prompt, _: sample_of(name, kind_asked_in(prompt)), special)
    train("ppo", policy, rows_for(ANSWERS), failure_penalty=1, max_failure_rate=1)
    expected = {f"Write: {kind}.": (GRADES[kind] - 1) / 4 if answer else -1 for kind, answer in ANSWERS.items()}
    assert rewards_by_prompt == pytest.approx(expected, abs=1e-4)
    assert set(seen) == {prompt_text(name, kind) for kind in ANSWERS}
    for row in json.loads((tmp_path / "out/heldout.json").read_text())["rows"]:
        grade = GRADES[kind_asked_in(row["prompt"][0]["content"])]
        assert (row["before_grade"], row["after_grade"]) == pytest.approx((grade, grade), abs=1e-4)


def test_a_resumed_run_has_the_answers_from_before(scripted, train, tmp_path):
    name = "deepseek_r1_distill"
    policy, _, _ = scripted(name, lambda prompt, _: sample_of(name, kind_asked_in(prompt)))
    for steps in (1, 2):
        train("ppo", policy, rows_for(["finished", "cut in reasoning"]), max_steps=steps, max_failure_rate=1)
        rows = json.loads((tmp_path / "out/heldout.json").read_text())["rows"]
        assert [row["before_grade"] for row in rows] == pytest.approx([4, 1], abs=1e-4)


@pytest.mark.parametrize("command", ["pairs", "ppo", "grpo", "rloo"])
@pytest.mark.parametrize(("name", "options"), [("qwen2_5", {}), ("smollm2", {}), ("qwen3", {"enable_thinking": False})])
def test_without_a_reasoning_mode_nothing_is_hidden(name, options, command, scripted, pairs_of, train, judged):
    hiding = "<think>Rude, quality 2.</think>Kind, quality 5."
    policy, _, _ = scripted(name, lambda _, number: Written(hiding if number else "Fine, quality 4."))
    rows = [{"prompt": user("Hello"), "chat_template_kwargs": options}]
    if command == "pairs":
        [pair] = pairs_of(policy, rows)
        assert pair["rejected"] == [{"role": "assistant", "content": hiding}]
    else:
        train(command, policy, rows)
    assert {"Rude, quality 2." in prompt for prompt in judged() if "Kind, quality 5." in prompt} == {True}


def test_a_plain_prompt_sampled_as_chat_comes_out_as_chat(scripted, pairs_of):
    policy, _, _ = scripted("qwen3", finished_then_the_kind_asked("qwen3"))
    [pair] = pairs_of(policy, [{"prompt": "Write: cut in answer."}])
    assert pair["prompt"] == user("Write: cut in answer.")
    assert pair["chosen"] == [{"role": "assistant", "content": ANSWERS["finished"], "reasoning_content": THOUGHT}]


def call_as_rendered(name, town="Oslo, quality 5"):
    """The message, and what the policy writes for it before its end token."""
    call = {"type": "function", "function": {"name": "forecast", "arguments": {"town": town}}}
    # Which key gpt-oss's template reads depends on the version of transformers.
    keys = ("reasoning_content", "thinking")
    messages = [{"role": "assistant", "content": "", key: THOUGHT, "tool_calls": [call]} for key in keys]
    message = max(messages, key=lambda each: THOUGHT in policies.render(name, [*user("Rain?"), each]))
    prompt = policies.render(name, user("Rain?"), tools=[FORECAST], add_generation_prompt=True)
    text = policies.render(name, [*user("Rain?"), message], tools=[FORECAST]).removeprefix(prompt)
    return message, Written(text.rstrip().removesuffix(END).removesuffix("<|call|>"))


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@both_spellings
def test_a_sampled_tool_call_stays_a_call(name, special, scripted, pairs_of, train, judged, monkeypatch, tmp_path):
    message, call = call_as_rendered(name)
    policy, tokenizer, seen = scripted(name, lambda _, n: call if n else sample_of(name, "finished"), special)
    rows = [{"prompt": user("Rain?"), "tools": [FORECAST]}]
    [pair] = pairs_of(policy, rows)
    assert (pair["chosen"], pair["tools"]) == ([message], [FORECAST])

    trained = policies.record_dpo_tokens(monkeypatch)
    train("dpo", policy, rows)
    assert read_rows(tmp_path / "out/round-1/pairs.jsonl")[0]["tools"] == [FORECAST]
    expected = policies.render(name, [*user("Rain?"), message], tools=[FORECAST])
    assert whole_text(tokenizer, trained[0], "chosen") == expected

    as_pairs_judged = set(judged())
    train("ppo", policy, rows, output_dir=tmp_path / "ppo")
    assert {prompt for prompt in judged() if "I don't know." not in prompt} == as_pairs_judged
    assert all("Tomorrow's weather" in prompt for prompt in seen + judged() if "Rain?" in prompt)


@pytest.mark.parametrize("command", ["ppo", "grpo", "rloo"])
def test_each_row_has_its_own_form_tools_and_options(command, scripted, train, judged):
    policy, _, seen = scripted("qwen3", lambda *_: Written("Fine, quality 4."))
    rows = [
        {"prompt": "Plain", "tools": None},
        {"prompt": [{"from": "human", "value": "Rain?"}], "tools": json.dumps([FORECAST])},
        {"prompt": user("Quick"), "chat_template_kwargs": {"enable_thinking": False}},
    ]
    train(command, policy, rows, remove_unused_columns=True)
    shown = {"Plain": {}, "Rain?": {"tools": [FORECAST]}, "Quick": {"enable_thinking": False}}
    assert set(seen) == {policies.render("qwen3", user(q), add_generation_prompt=True, **shown[q]) for q in shown}
    assert {("Rain?" in prompt, "Tomorrow's weather" in prompt) for prompt in judged()} == {
        (True, True),
        (False, False),
    }


def forecast(town: str) -> str:
    """Tomorrow's weather

    Args:
        town: Where
    """
    return "Sleet all day"


def python_trainer(policy, folder, reward, rows, **options):
    args = trl.GRPOConfig(str(folder), num_generations=2, max_steps=1, **QUIET | {"max_completion_length": 400})
    dataset = Dataset.from_list(rows * 2)
    return prometheus_train.GRPOTrainer(policy, reward_funcs=reward, args=args, train_dataset=dataset, **options)


@pytest.mark.parametrize(("name", "is_hidden"), [("qwen3", True), ("qwen2_5", False)])
def test_the_tool_loop(name, is_hidden, scripted, server, judged, tmp_path):
    _, call = call_as_rendered(name, "Oslo")
    final = Written("<think>Aside.</think>Rude, quality 2.<think>Hm.</think>Kind.")
    policy, _, _ = scripted(name, lambda prompt, _: final if "Sleet" in prompt else call)
    judge_reward, answers = JudgeReward(Judge(url=server.url, feedbacks=0)), []

    def wrapped(prompts, completions, **columns):
        assert "tools" not in columns
        answers.extend(sampled.answer for sampled in SampledBatch.current.rows)
        return judge_reward(prompts, completions, **columns)

    python_trainer(policy, tmp_path, wrapped, [{"prompt": user("Rain?")}], tools=[forecast]).train()
    called, result, reply = answers[0].turns
    assert (called.text, [json.loads(each)["function"]["name"] for each in called.tool_calls]) == ("", ["forecast"])
    assert (result.role, result.text) == ("tool", "Sleet all day")
    assert reply.text == (final.text.removeprefix("<think>Aside.</think>") if is_hidden else final.text)
    assert {"Tomorrow's weather" in prompt and reply.text in prompt for prompt in judged()} == {True}


class Station:
    def reset(self, **row):
        return " It is autumn."

    def forecast(self, town: str) -> str:
        """Tomorrow's weather.

        Args:
            town: The place.
        """
        return "Sleet all day"


async def slow_forecast(town: str) -> str:
    """Tomorrow's weather.

    Args:
        town: The place.
    """
    return "Sleet all day"


slow_forecast.__name__ = "forecast"


@pytest.mark.parametrize("trainer_class", [GRPOTrainer, PPOTrainer])
@pytest.mark.parametrize(
    ("options", "ahead"),
    [({"tools": [forecast]}, 1), ({"tools": [slow_forecast]}, 0), ({"environment_factory": Station}, 0)],
)
def test_tools_and_environments_reach_the_judge(trainer_class, options, ahead, scripted, server, judged, tmp_path):
    _, call = call_as_rendered("qwen3", "Oslo")
    policy, _, _ = scripted("qwen3", lambda prompt, _: Written("Kind, quality 5.") if "Sleet" in prompt else call)
    config_class = GRPOConfig if trainer_class is GRPOTrainer else PPOConfig
    settings = {"max_steps": 2, "num_generations": 2, "max_completion_length": 400, "rollouts_ahead": ahead}
    settings["num_iterations"] = 1
    reward = JudgeReward(Judge(url=server.url, feedbacks=0, discount_appeals=False))
    dataset = Dataset.from_list([{"prompt": user("Rain?")}] * 4)
    trainer = trainer_class(policy, reward, config_class(str(tmp_path), **QUIET | settings), dataset, **options)
    trainer.train()
    assert logged(trainer, "judge/mean") == pytest.approx([1, 1])
    of_rollouts = [prompt for prompt in judged() if "quality 5" in prompt]
    assert {("Sleet all day" in prompt, "It is autumn" in prompt) for prompt in of_rollouts} == {
        (True, "tools" not in options)
    }


def test_a_rollout_func_with_padding_and_an_environments_text(scripted, tmp_path):
    policy, tokenizer, _ = scripted("qwen3_5_think", None)
    parts = [f"Hm.</think>First.{END}", "Try again.<think>", f"Hm.</think>Second.{END}<|endoftext|>"]
    first, environment, second = map(tokenizer.encode, parts)
    mask = [1] * len(first) + [0] * len(environment) + [1] * len(second)
    answers = []

    def rollout(prompts, trainer):
        one = {"prompt_ids": tokenizer.encode("Hello<think>"), "completion_ids": first + environment + second}
        one |= {"logprobs": [0.0] * len(mask), "env_mask": mask}
        return {key: [value] * len(prompts) for key, value in one.items()}

    def reward(completions, **_):
        answers.extend(sampled.answer for sampled in SampledBatch.current.rows)
        return [0.0] * len(completions)

    python_trainer(policy, tmp_path, reward, [{"prompt": user("Hello")}], rollout_func=rollout).train()
    expected = [("assistant", "First."), ("tool", "Try again."), ("assistant", "Second.")]
    assert [(turn.role, turn.text) for turn in answers[0].turns] == expected


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "Rain?", "tools": [FORECAST]}, {}, "plain prompt.*`tools`"),
        ({"prompt": user("Rain?"), "tools": [FORECAST]}, {"tools": [forecast]}, "wouldn't see the dataset's `tools`"),
        ({"prompt": user("Rain?"), "chat_template_kwargs": {"a": 1}}, {"rollout_func": print}, "chat_template_kwargs"),
        ({"prompt": user("Rain?"), "tools": "forecast"}, {}, "isn't valid JSON"),
    ],
)
def test_a_column_that_the_policy_cannot_see_stops_the_run(row, options, message, scripted, judge, tmp_path):
    policy, _, _ = scripted("qwen3", None)
    with pytest.raises(InputError, match=message):
        python_trainer(policy, tmp_path, JudgeReward(judge), [row], **options).train()


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_system_column_outside_the_prompt_is_named(is_merged, scripted, judge, tmp_path, caplog):
    policy, _, _ = scripted("qwen2_5", lambda *_: Written("Oui"))
    system = [{"role": "system", "content": "Reply in French."}] if is_merged else []
    row = {"prompt": system + user("Rain?"), "system": "Reply in French."}
    python_trainer(policy, tmp_path, JudgeReward(judge), [row]).train()
    assert ("sees the column 'system'" in caplog.text) == (not is_merged)
