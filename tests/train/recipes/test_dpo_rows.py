"""Which tokens `prometheus-train dpo` makes of a file of pairs."""

import json

import pytest
import trl
from datasets import Dataset

import policies
from json_lines import write_rows
from policies import END, train_flags


def said(role, content, **more):
    return [{"role": role, "content": content, **more}]


def chat_pair(prompt="Name a metal.", chosen="Tin.", rejected="Oak.", **more):
    return {
        "prompt": said("user", prompt),
        "chosen": said("assistant", chosen),
        "rejected": said("assistant", rejected),
        **more,
    }


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": parameters}}


def calling(name, **arguments):
    return said("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


PLAIN = {"prompt": "Two and two make", "chosen": " four", "rejected": " five"}
WITH_SYSTEM = chat_pair() | {"prompt": said("system", "Be brief.") + said("user", "Name a metal.")}
IN_TRLS_FORM = [
    chat_pair(tools=[tool("tide", port={"type": "string"})]) | {"chosen": calling("tide", port="Hull", days=1)},
    chat_pair(tools=[tool("add", a={"type": "number"})]) | {"chosen": calling("add", days=0.5, port="Leith")},
    chat_pair(tools=json.dumps([tool("clock")]), chat_template_kwargs={"enable_thinking": False}),
    chat_pair() | {"chosen": said("assistant", "Tin.", reasoning_content="Tin is one.")},
    WITH_SYSTEM,
    PLAIN,
]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return policies.save(tmp_path_factory.mktemp("policy"), "qwen3")


@pytest.fixture
def dpo(run, policy, tmp_path, monkeypatch):
    """Returns how the command ran, and the tokens that it trained on."""
    trained = policies.record_dpo_tokens(monkeypatch)

    def dpo(rows, **settings):
        data = write_rows(tmp_path / "pairs.jsonl", rows)
        return run("prometheus-train", "dpo", *train_flags(policy, data, tmp_path / "out", **settings)), trained

    return dpo


@pytest.fixture
def tokens_by_trl(policy, tmp_path):
    """Of a dataset with that one row, in which Arrow has no keys to fill in."""

    def tokens_by_trl(row):
        args = trl.DPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, max_length=None, report_to="none")
        dataset = Dataset.from_list([row], on_mixed_types="use_json")
        [tokens] = trl.DPOTrainer(policy, args=args, train_dataset=dataset).train_dataset
        return {name: tokens[name] for name in ("prompt_ids", "chosen_ids", "rejected_ids")}

    return tokens_by_trl


@pytest.mark.parametrize("rows", [IN_TRLS_FORM, IN_TRLS_FORM[::-1]], ids=["chat first", "plain first"])
def test_rows_whose_keys_differ_get_trls_tokens(dpo, tokens_by_trl, rows):
    ran, trained = dpo(rows)
    assert ran.status == 0, ran.err
    assert trained == [tokens_by_trl(row) for row in rows]


HUMAN = "\n\nHuman: Name a metal.\n\nAssistant:"
SHAPES = {
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "Name a metal."}],
            "chosen": {"from": "gpt", "value": "Tin."},
            "rejected": {"from": "gpt", "value": "Oak."},
        },
        chat_pair(),
    ),
    "system column": (
        {"system": "Be brief.", "prompt": "Name a metal.", "chosen": "Tin.", "rejected": "Oak."},
        WITH_SYSTEM,
    ),
    "prompt repeated": (
        {"prompt": HUMAN, "chosen": f"{HUMAN} Tin.", "rejected": f"{HUMAN} Oak."},
        {"prompt": HUMAN, "chosen": " Tin.", "rejected": " Oak."},
    ),
    "whole chats": ({side: chat_pair()["prompt"] + chat_pair()[side] for side in ("chosen", "rejected")}, chat_pair()),
    "plain with tools": (
        {
            "prompt": "Name a metal.",
            "chosen": "Tin.",
            "rejected": "Oak.",
            "tools": [tool("ore", kind={"type": "string"})],
        },
        chat_pair(tools=[tool("ore", kind={"type": "string"})]),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_get_the_tokens_of_trls_form(dpo, tokens_by_trl, shape):
    given, meant = SHAPES[shape]
    ran, trained = dpo([given])
    assert ran.status == 0, ran.err
    assert trained == [tokens_by_trl(meant)]
    assert "pairs.jsonl: " in ran.err, "it says how the columns were read"


def test_a_question_column_is_read_or_named(dpo, tokens_by_trl):
    ran, trained = dpo([{"question": PLAIN["prompt"], "chosen": " four", "rejected": " five"}])
    assert "question" in ran.err
    assert (ran.status, trained) in [(2, []), (0, [tokens_by_trl(PLAIN)])]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"prompt": said("user", " ")}, "it is empty"),
        ({"prompt": {"text": "Hello"}}, "bad prompt"),
        ({"prompt": "\ud800"}, "line 2"),
        ({"chosen": [{"role": "narrator", "content": "Tin."}]}, "narrator"),
        ({"rejected": [["Oak."]]}, "rejected is a bad completion"),
        ({"rejected": []}, "rejected has no messages"),
        ({"tools": "tide"}, "bad tools"),
        ({"chat_template_kwargs": [1]}, "bad chat_template_kwargs"),
    ],
)
def test_a_bad_row_is_named(dpo, bad, message):
    ran, trained = dpo([chat_pair(), chat_pair() | bad])
    assert (ran.status, trained) == (2, [])
    assert "line 2" in ran.err
    assert message in ran.err


def test_a_bad_date_is_named(dpo):
    ran, trained = dpo([chat_pair(), chat_pair(chat_template_date="soon")])
    assert (ran.status, trained) == (2, [])
    assert "`chat_template_date` must be a date such as 2026-01-31, not 'soon'" in ran.err


def test_a_pair_that_the_template_refuses_is_named(dpo, tmp_path):
    twice = chat_pair() | {"prompt": said("user", "Hello") * 2}
    ran, _ = dpo([chat_pair(), twice], model_name_or_path=policies.save(tmp_path / "gemma", "gemma"))
    assert ran.status == 2
    assert "pair 2" in ran.err


@pytest.mark.parametrize("true", [True, "True"])
def test_a_cut_off_completion_gets_no_ending(dpo, true):
    flags = {"chosen_cut_off": False, "rejected_cut_off": true}
    in_reasoning = chat_pair(**flags) | {"rejected": said("assistant", "", reasoning_content="Let me")}
    _, trained = dpo([PLAIN | flags, chat_pair(rejected="Perhaps ", **flags), in_reasoning])
    decode = policies.tokenizer("qwen3").decode
    assert [decode(tokens["rejected_ids"]) for tokens in trained] == [" five", "Perhaps ", "<think>\nLet me"]
    assert all(END in decode(tokens["chosen_ids"]) for tokens in trained)


def test_a_run_on_whole_chats_is_recorded_as_release_0_1_0_did(dpo, tmp_path):
    dpo([SHAPES["whole chats"][0]])
    recipe = json.loads((tmp_path / "out/recipe.json").read_text())
    assert recipe["dataset or rubric"] == "5a482593c34bc6e67e03f725f0b0c4e6"
