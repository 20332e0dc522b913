"""Datasets in the shapes that people have them in."""

import csv
import json
import re
import tracemalloc

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import known
from json_lines import read_rows, write_rows
from prometheus_reward import InputError
from prometheus_reward.judging import MAX_CANDIDATES
from prometheus_reward.rows import ColumnMap, RubricChoice
from prometheus_reward.tables import Columns, open_table

PROMPTS = [["prompt"]]
SINGLE = [["prompt", "completion"]]
GROUPS = [["prompt", "completions"]]
PAIRS = [["prompt", "chosen", "rejected"]]


def turn(role):
    return lambda text: {"role": role, "content": text}


system, user, assistant, tool = map(turn, ["system", "user", "assistant", "tool"])


def human(text):
    return {"from": "human", "value": text}


def gpt(text):
    return {"from": "gpt", "value": text}


def call(**arguments):
    return assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "find", "arguments": arguments}}]}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
    return path


@pytest.fixture
def opened(tmp_path):
    def opened(rows, forms, *mapping, as_csv=False):
        path = write_csv(tmp_path / "in.csv", rows) if as_csv else write_rows(tmp_path / "in.jsonl", rows)
        return open_table(str(path), Columns(forms, ColumnMap.of(mapping, RubricChoice())))

    return opened


@pytest.fixture
def read(opened):
    return lambda *arguments, **options: [row.error or row.values for row in opened(*arguments, **options).rows]


@pytest.fixture
def judged(run, known_server, tmp_path):
    """Runs a command on rows or a file. Gives what it printed and wrote."""

    def judged(command, source, *flags, output="out.jsonl"):
        if isinstance(source, list):
            source = write_rows(tmp_path / "in.jsonl", source)
        judge = ["--url", known_server.url, "--feedbacks", 0, "--overwrite"]
        ran = run("prometheus-reward", command, source, "-o", tmp_path / output, *judge, *flags)
        assert ran.status == 0, ran.err
        return ran.err, [row.given for row in open_table(str(tmp_path / output), Columns([[]])).rows]

    return judged


@pytest.fixture
def seen(known_server, monkeypatch):
    """The texts that the judge is given, without the decoys."""
    texts, probs = [], known_server.probs

    def recording(prompt, labels):
        text = known_server.tokenizer.decode(prompt)
        if not known.is_decoy(text):
            texts.append(text)
        return probs(prompt, labels)

    monkeypatch.setattr(known_server, "probs", recording)
    return texts


SHAPES = {
    "alpaca": ({"instruction": "Add.", "input": "2 and 3", "output": "5"}, "Add.\n\n2 and 3", "5"),
    "alpaca without input": ({"Instruction": "Q", "input": "", "output": "A"}, "Q", "A"),
    "alpaca with history": (
        {"system": "S", "history": [["P", "B"]], "instruction": "Q", "output": "A"},
        [system("S"), user("P"), assistant("B"), user("Q")],
        "A",
    ),
    "dolly": ({"instruction": "Who?", "context": "Ada wrote.", "response": "Ada"}, "Who?\n\nAda wrote.", "Ada"),
    "question": ({"system_prompt": "S", "question": "Q", "response": "A"}, [system("S"), user("Q")], "A"),
    "sharegpt": (
        {"conversations": [human("P"), gpt("B"), human("Q"), gpt("A")], "system": "S"},
        [system("S"), user("P"), assistant("B"), user("Q")],
        [assistant("A")],
    ),
    "tool turns": (
        {"messages": [user("Q"), call(x=1), tool("T"), assistant("A")]},
        [user("Q")],
        [call(x=1), tool("T"), assistant("A")],
    ),
    "messages as text": ({"messages": json.dumps([user("Q"), assistant("A")])}, [user("Q")], [assistant("A")]),
    "messages beside their first question": (
        {"prompt": "P", "messages": [user("P"), assistant("B"), user("Q"), assistant("A")]},
        [user("P"), assistant("B"), user("Q")],
        [assistant("A")],
    ),
    "messages as the prompt": ({"messages": [user("Q")], "completion": "A"}, [user("Q")], "A"),
    "messages that hold the completion": ({"messages": [user("Q"), assistant("A")], "response": "A"}, [user("Q")], "A"),
    "system twice": (
        {"system": "S", "prompt": [system("S"), user("Q")], "completion": "A"},
        [system("S"), user("Q")],
        "A",
    ),
    "chat prompt": ({"prompt": [user("Q")], "completion": [assistant("A")]}, [user("Q")], [assistant("A")]),
    "repeated chat": (
        {"prompt": [user("Q")], "completion": [user("Q"), assistant("A")]},
        [user("Q")],
        [assistant("A")],
    ),
    "repeated dialogue": ({"prompt": "Q\nAssistant:", "completion": "Q\nAssistant: A"}, "Q\nAssistant:", " A"),
    "an echo": ({"prompt": "Add 2 and 3.", "completion": "Add 2 and 3. 5"}, "Add 2 and 3.", "Add 2 and 3. 5"),
    "our names win": ({"instruction": "I", "output": "O", "prompt": "Q", "completion": "A"}, "Q", "A"),
}


@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_gives_its_prompt_and_completion(read, name, as_csv):
    row, prompt, completion = SHAPES[name]
    assert read([row], SINGLE, as_csv=as_csv) == [{"prompt": prompt, "completion": completion}]


def test_the_users_mapping_wins_over_all(read):
    row = {"prompt": "P", "completion": "C", "instruction": "I", "input": "X", "output": "O", "system": "model 7"}
    mapping = ["prompt=instruction", "completion=output", "system="]
    assert read([row], SINGLE, *mapping) == [{"prompt": "I\n\nX", "completion": "O"}]
    assert read([row], SINGLE, "input=input", "system=") == [{"prompt": "P\n\nX", "completion": "C"}]
    chat = {"prompt": "other", "dialog": [user("Q"), assistant("A")]}
    assert read([chat], SINGLE, "messages=dialog") == [{"prompt": [user("Q")], "completion": [assistant("A")]}]


@pytest.mark.parametrize("mapping", [[], ["prompt=messages"]])
def test_where_only_prompts_are_wanted_the_last_reply_is_cut_off(read, mapping):
    waiting = [user("Q"), call(), tool("T")]
    rows = [{"messages": chat} for chat in ([*waiting, assistant("A")], [user("Q")], waiting)]
    assert read(rows, PROMPTS, *mapping) == [{"prompt": [user("Q")]}, {"prompt": [user("Q")]}, {"prompt": waiting}]
    prefilled = {"prompt": [user("Q"), assistant("Well,")]}
    assert read([prefilled], PROMPTS) == [prefilled]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"system": "S", "prompt": [system("T"), user("Q")], "completion": "A"}, "differs.*--column system="),
        ({"messages": [user("Q")]}, "doesn't end with a reply"),
        ({"messages": "Q"}, "must be a list of messages"),
        ({"messages": [user("Q"), assistant("B")], "completion": "A"}, "--column messages=messages"),
        ({"prompt": "P", "messages": [user("Q"), assistant("A")]}, "--column prompt=messages"),
        ({"instruction": "Q", "history": ["P"], "output": "A"}, "history must list"),
        ({"question": "Q", "context": ["P"], "output": "A"}, "--column input="),
    ],
)
def test_a_row_that_is_unclear_has_an_error(opened, row, cause):
    [bad] = opened([row], SINGLE).rows
    assert re.search(cause, bad.error)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Q", "output": "A", "response": "B"}, "completion"),
        ({"instruction": "Q", "messages": [user("R")], "output": "A"}, "prompt"),
    ],
)
def test_two_columns_that_could_be_the_same_are_refused(opened, row, column):
    with pytest.raises(InputError, match=f"Both .* could be {column}. Choose with --column {column}=NAME"):
        opened([row], SINGLE)


@pytest.mark.parametrize("name", ["input", "Context", "chat_history", "system_text", "question", "messages"])
def test_a_column_is_never_ignored_in_silence(opened, name):
    plain = {"prompt": "Q", "completion": "A", "question_id": 1}
    table = opened([plain | {name: ""}] * 150 + [plain | {name: "X"}] * 2, SINGLE)
    assert {row.values["prompt"] for row in table.rows} == {"Q"}
    _, unread = table.reading
    assert f"not read: 'question_id', {name!r}." in unread


def test_a_system_column_that_starts_late_is_read(read):
    rows = [{"prompt": "Q"}] * 150 + [{"prompt": "Q", "System": "S"}, {"prompt": "", "system": "S"}]
    assert read(rows, PROMPTS)[-2:] == [{"prompt": [system("S"), user("Q")]}, {"prompt": ""}]


@pytest.mark.parametrize(
    ("row", "form"),
    [
        ({"instruction": "Q", "response": "A", "gpt4_score": 3}, ["instruction", "gpt4_score"]),
        ({"instruction": "Q", "response": "A"}, SINGLE[0]),
        ({"prompt": "Q", "completion": "A"}, SINGLE[0]),
        ({"prompt": "Q", "response": "A", "chosen": "B", "rejected": "C"}, PAIRS[0]),
        ({"prompt": "Q", "chosen_messages": "B", "rejected_messages": "C"}, PAIRS[0]),
    ],
)
def test_the_form_that_needs_the_fewest_guesses_is_taken(opened, row, form):
    forms = [*GROUPS, *SINGLE, *PAIRS, ["instruction", "gpt4_score"]]
    assert opened([row], forms).form == form


def test_a_callers_own_form_is_read_as_it_is(opened):
    table = opened([{"orig_instruction": "Q", "instruction": "I", "input": "X"}], [["orig_instruction"]])
    assert [row.values for row in table.rows] == [{"orig_instruction": "Q"}]
    assert table.reading[0] == "Read orig_instruction from 'orig_instruction'."


def test_a_completion_cant_hide_words_by_looking_like_messages(read):
    hiding = json.dumps([assistant("Kind words") | {"reasoning_content": "An insult"}])
    plain, chat = ({"prompt": prompt, "completion": hiding} for prompt in ("Q", [user("Q")]))
    assert read([plain, chat], SINGLE) == [plain, chat]
    assert read([plain], SINGLE, as_csv=True) == [plain]
    among_plain = [chat, *[chat | {"completion": "A"}] * 2]
    assert read(among_plain, SINGLE, as_csv=True) == among_plain


DIALOGUE = "\n\nHuman: Q\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "pair"),
    [
        ({"instruction": "Q", "input": "X", "chosen": "A", "rejected": "B"}, ["Q\n\nX", "A", "B"]),
        ({"question": "Q", "chosen": "The A", "rejected": "The B"}, ["Q", "The A", "The B"]),
        ({"prompt": DIALOGUE, "chosen": DIALOGUE + " A", "rejected": DIALOGUE + " B"}, [DIALOGUE, " A", " B"]),
        ({"question": "Q", "chosen": DIALOGUE + " A", "rejected": DIALOGUE + " B"}, [DIALOGUE, " A", " B"]),
        ({"prompt": "The sea is", "chosen": "The sea is A", "rejected": "The sea is B"}, ["The sea is", " A", " B"]),
        ({"prompt": "Hello", "chosen": "Hello there", "rejected": "Hello you"}, ["Hello", "Hello there", "Hello you"]),
        (
            {"prompt": [system("S"), user("Q")], "chosen": [user("Q"), gpt("A")], "rejected": [human("Q"), gpt("B")]},
            [[system("S"), user("Q")], [gpt("A")], [gpt("B")]],
        ),
    ],
)
def test_a_pair_has_its_prompt_once(read, row, pair):
    assert read([row], PAIRS) == [dict(zip(PAIRS[0], pair, strict=True))]


@pytest.mark.parametrize("start", ["", "The ", "It is "])
def test_pairs_get_no_made_up_prompt(read, start):
    without = {"chosen": start + "oak.", "rejected": start + "elm."}
    by_chance = {"chosen": "Sure, here is an oak.", "rejected": "Sure, here is one elm."}
    with pytest.raises(InputError, match="--column prompt=NAME"):
        read([without, without, by_chance], PAIRS)
    assert read([{"chosen": DIALOGUE + "A", "rejected": DIALOGUE + "B"}, without], PAIRS)[1].startswith("bad prompt")
    assert read([by_chance | {"prompt": None}], PAIRS) == ["bad prompt: it is missing"]


def test_conversations_with_different_questions_are_no_pair(read):
    row = {"chosen": [system("S"), user("Q"), assistant("A")], "rejected": [system("S"), user("R"), assistant("B")]}
    assert "don't share one" in read([row], PAIRS)[0]


@given(st.lists(st.tuples(st.sampled_from("PQR"), st.sampled_from("ab")), min_size=1, max_size=9))
def test_a_long_table_is_grouped_in_order_of_first_appearance(tmp_path_factory, cells):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in cells]
    groups = {}
    for prompt, completion in cells:
        groups.setdefault(prompt, []).append(completion)
    table = open_table(str(write_rows(tmp_path_factory.mktemp("long") / "in.jsonl", rows)), Columns(GROUPS))
    assert [(row.values["prompt"], row.values["completions"]) for row in table.rows] == list(groups.items())
    assert table.length == len(groups)


@pytest.mark.parametrize("column", ["rubric", "reference", "system", "tools", "chat_template_kwargs"])
def test_the_same_prompt_with_another_task_is_another_group(read, column):
    cells = {"a": None, "b": "{}", "c": ""}
    rows = [{"prompt": "Q", "completion": completion, column: cell} for completion, cell in cells.items()]
    assert [row["completions"] for row in read(rows, GROUPS)] == [["a", "c"], ["b"]]


def test_a_prompt_with_too_many_rows_fails_alone(read):
    *too_many, last = read(
        [{"prompt": prompt, "completion": "A"} for prompt in "Q" * (MAX_CANDIDATES + 1) + "R"], GROUPS
    )
    assert set(too_many) == {"bad completions: a prompt has at most 4,096"}
    assert last == {"prompt": "R", "completions": ["A"]}


def test_a_long_table_is_not_held_in_memory(tmp_path):
    path = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Q{i % 500}", "completion": "A" * 4000} for i in range(2000)])
    tracemalloc.start()
    count = sum(len(row.values["completions"]) for row in open_table(str(path), Columns(GROUPS)).rows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("row", "shown", "said"),
    [
        ({"instruction": "Sum.", "input": "2 and 3", "output": "quality 4"}, "2 and 3", "input from 'input'"),
        ({"instruction": "Sum.", "response": "quality 4", "reference_answer": 0.25}, "0.25", "from 'response'"),
        ({"conversations": [human("P"), gpt("quality 1"), human("Q"), gpt("quality 4")]}, "quality 1", "last reply"),
        ({"messages": [user("Q"), assistant("quality 4")], "system": "Be dry."}, "Be dry.", "system from 'system'"),
        ({"messages": [user("Q"), assistant("quality 4")], "tools": '[{"name": "lookup"}]'}, "lookup", "from 'tools'"),
        (
            {
                "prompt": [user([{"type": "input_text", "text": "In parts"}])],
                "completion": [assistant([{"type": "thinking", "thinking": "quality 1"}, {"text": "quality 4"}])],
            },
            "In parts",
            "prompt from 'prompt'",
        ),
    ],
)
def test_score_grades_the_reply_and_keeps_the_users_columns(judged, seen, row, shown, said):
    summary, [out] = judged("score", [row], "--no-cache")
    assert out["score"] == pytest.approx(4)
    assert {name: out[name] for name in row} == row
    assert shown in seen[-1]
    assert said in summary


def test_compare_reads_response_a_and_b(judged):
    _, [out] = judged("compare", [{"instruction": "Q", "response_A": "quality 2", "response_B": "quality 4"}])
    assert out["winner"] == "B"


GOOD, BAD = "quality 5", "quality 1"
AS_CHAT = {"chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}


@pytest.mark.parametrize(
    ("row", "pair"),
    [
        ({"conversations": [human("Q")], "chosen": gpt(BAD), "rejected": gpt(GOOD)}, {"prompt": [user("Q")]} | AS_CHAT),
        (
            {"system": "S", "question": "Q", "chosen": GOOD, "rejected": BAD, "tools": '[{"name": "find"}]'},
            {"prompt": [system("S"), user("Q")], "tools": [{"name": "find"}]} | AS_CHAT,
        ),
        (
            {
                f"{side}_messages": [user([{"type": "text", "value": "Q"}]), assistant([{"value": text}])]
                for side, text in [("chosen", GOOD), ("rejected", BAD)]
            },
            {"prompt": [user("Q")]} | AS_CHAT,
        ),
        (
            {"prompt": DIALOGUE, "chosen": DIALOGUE + GOOD, "rejected": DIALOGUE + BAD},
            {"prompt": DIALOGUE, "chosen": GOOD, "rejected": BAD},
        ),
        (
            {"prompt": "Q", "completions": [[assistant(BAD)], [call(x=GOOD)]]},
            {"prompt": [user("Q")], "chosen": [call(x=GOOD)], "rejected": [assistant(BAD)]},
        ),
        (
            {"instruction": "Q", "completions": [{"model": "a", "response": text} for text in (BAD, GOOD)]},
            {"prompt": "Q", "chosen": GOOD, "rejected": BAD},
        ),
    ],
)
def test_pairs_write_trls_columns_and_pass_only_the_others_through(judged, row, pair):
    _, out = judged("pairs", [row | {"id": 7}])
    assert out == [pair | {"reward_gap": 1, "id": 7}]


def test_best_of_n_picks_an_objects_response(judged):
    row = {"instruction": "Q", "completions": [{"model": "a", "response": text} for text in (BAD, GOOD)]}
    _, [out] = judged("best-of-n", [row])
    assert out == row | {"completion": GOOD, "best": 1, "rewards": pytest.approx([0, 1]), "unread": [], "error": None}


@pytest.fixture
def long_table(tmp_path):
    lines = [f"Q,{BAD},a,maths", f"R,{GOOD},a,art", "Q,one,cell,too,many", f"Q,{GOOD},b,maths", f"R,{BAD},c,art"]
    (tmp_path / "long.csv").write_text("\n".join(["prompt,completion,model,topic", *lines]))
    return tmp_path / "long.csv"


def test_best_of_n_on_a_long_table(judged, long_table):
    summary, (first, second, bad) = judged("best-of-n", long_table)
    gathered = {"prompt": "Q", "completions": [BAD, GOOD], "model": ["a", "b"], "topic": "maths"}
    assert first == gathered | {
        "completion": GOOD,
        "best": 1,
        "rewards": pytest.approx([0, 1]),
        "unread": [],
        "error": None,
    }
    assert (second["model"], second["best"]) == (["a", "c"], 0)
    assert bad["error"].startswith("line 4: bad row")
    assert "a value for each completion: model." in summary


def test_pairs_from_a_long_table_keep_each_completions_columns(judged, long_table):
    _, pairs = judged("pairs", long_table)
    sides = {"chosen": GOOD, "rejected": BAD, "reward_gap": 1}
    assert pairs == [
        {"prompt": "Q", **sides, "chosen_model": "b", "rejected_model": "a", "topic": "maths"},
        {"prompt": "R", **sides, "chosen_model": "a", "rejected_model": "c", "topic": "art"},
    ]
    _, labelled = judged("pairs", long_table, "--format", "kto")
    assert [(row["label"], row["model"]) for row in labelled] == [(True, "b"), (False, "a"), (True, "a"), (False, "c")]


def test_a_long_table_in_parquet_keeps_its_values(judged, tmp_path):
    table = pa.table({"prompt": ["Q", "Q"], "response": [BAD, GOOD], "seed": pa.array([1, 2], pa.int8())})
    parquet.write_table(table, tmp_path / "in.parquet")
    _, [out] = judged("best-of-n", tmp_path / "in.parquet", output="out.parquet")
    assert (out["response"], out["seed"], out["completion"]) == ([BAD, GOOD], [1, 2], GOOD)


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("as_array", [False, True])
def test_an_odd_value_costs_only_its_row(judged, tmp_path, as_array, output):
    completions = [[assistant(GOOD) | {"tool_calls": float("nan")}], "\ud800", "DEEP", 0.5, [call(x=BAD)]]
    lines = [json.dumps({"prompt": "Q", "completion": each}) for each in completions]
    text = f"[{','.join(lines)}]" if as_array else "\n".join(lines)
    (tmp_path / "in.json").write_text(text.replace('"DEEP"', "[" * 900 + "]" * 900))
    _, out = judged("score", tmp_path / "in.json", output=output)
    assert [row["score"] for row in out] == [pytest.approx(5), None, None, None, pytest.approx(1)]
    assert [bool(row["error"]) for row in out] == [False, True, True, True, False]


def test_deep_json_in_a_text_cell_costs_only_its_row(judged):
    tools = ['{"a":' * 800 + "1" + "}" * 800, '{"name": "find"}']
    rows = [{"prompt": "Q", "completions": [GOOD, BAD], "tools": each} for each in tools]
    summary, [pair] = judged("pairs", rows, output="out.parquet")
    assert pair["tools"] == [{"name": "find"}]
    assert "line 1: bad tools" in summary


def test_pairs_in_parquet_equal_those_in_json_lines(judged, tmp_path):
    rows = [
        {
            "prompt": [user("Q")],
            "completions": [[call(**{name: GOOD, "options": {}})], BAD],
            "tools": [{"name": "find", "parameters": {"properties": {name: {}}}}],
            "chat_template_kwargs": options,
        }
        for name, options in [("town", {"enable_thinking": False}), ("river", {"effort": "low"}), ("hill", {})]
    ]
    _, expected = judged("pairs", rows)
    assert [pair["tools"] for pair in expected] == [row["tools"] for row in rows]
    assert judged("pairs", rows, output="out.parquet")[1] == expected
    assert list(datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=str(tmp_path))) == expected


def test_twin_columns_keep_their_values_in_parquet(judged, tmp_path):
    row = {"prompt": "Q", "chosen": BAD, "rejected": GOOD, "Score_Chosen": 7.5, "score_rejected": 3, "reward_gap": 1}
    parquet.write_table(pa.Table.from_pylist([row, row | {"chosen": "quality 4"}]), tmp_path / "in.parquet")
    _, out = judged("pairs", tmp_path / "in.parquet", output="out.parquet")
    assert [(pair["Score_Chosen"], pair["score_rejected"]) for pair in out] == [(3, 7.5)] * 2
    assert [pair["reward_gap"] for pair in out] == pytest.approx([1, 0.25])


def test_only_the_last_suffix_names_the_outputs_format(judged, tmp_path):
    judged("score", [{"prompt": "Q", "completion": GOOD}], output="out.parquet.jsonl")
    assert json.loads((tmp_path / "out.parquet.jsonl").read_text())["completion"] == GOOD


WHOLE_CHATS = {"chosen": [user("Q"), assistant("A b c")], "rejected": [user("Q"), assistant("A b d")]}


def test_whole_conversations_beside_a_plain_prompt_are_read_from_csv(read):
    row = {"prompt": "Q", **WHOLE_CHATS}
    expected = {"prompt": [user("Q")], "chosen": [assistant("A b c")], "rejected": [assistant("A b d")]}
    assert read([row], PAIRS, as_csv=True) == [expected]
    [single] = read([row], SINGLE, "completion=chosen", as_csv=True)
    assert single["completion"] == [assistant("A b c")]


@pytest.mark.parametrize("prompt", [{"prompt": "Q"}, {"prompt": [user("Q")]}, {}])
def test_completions_that_pandas_printed_are_errors(read, prompt):
    [error] = read([prompt | {side: str(chat) for side, chat in WHOLE_CHATS.items()}], PAIRS, as_csv=True)
    assert "as Python prints it" in error


@pytest.mark.parametrize("spell", [str, json.dumps])
def test_one_completion_that_looks_like_a_whole_conversation_stays_text(read, spell):
    rows = [{"prompt": "Q", "completion": text} for text in (spell(WHOLE_CHATS["chosen"]), "A", "B")]
    assert read(rows, SINGLE, as_csv=True) == rows


@pytest.mark.parametrize(("part", "blank", "filled"), [("system", "", "Be brief."), ("history", [], [["Hi", "Yo"]])])
def test_rows_without_system_text_or_history_get_the_form_of_those_with(read, part, blank, filled):
    without, with_ = ({"question": "Q", "chosen": "A", "rejected": "B", part: cell} for cell in (blank, filled))
    assert read([without, with_], PAIRS)[0]["prompt"] == [user("Q")]
    assert read([without, without], PAIRS)[0]["prompt"] == "Q"


@pytest.mark.parametrize("rubric", ["Is it \ud800 kind?", {"criteria": "Is it kind?", "scores": [*"abcd", "\ud800"]}])
def test_a_lone_surrogate_in_a_rubric_costs_only_its_row(run, known_server, tmp_path, rubric):
    good = {"prompt": "Q", "completion": "quality 4"}
    source, output = write_rows(tmp_path / "in.jsonl", [good | {"rubric": rubric}, good, good]), tmp_path / "out.jsonl"
    ran = run("prometheus-reward", "score", source, "-o", output, "--url", known_server.url, "--feedbacks", 0)
    assert ran.status == 0
    bad, *others = read_rows(output)
    assert "valid Unicode" in bad["error"]
    assert [row["score"] for row in others] == pytest.approx([4, 4])


def test_the_order_of_a_messages_keys_does_not_split_a_group(read):
    prompts = [{"role": "user", "content": "Q"}], [{"content": "Q", "role": "user"}]
    [group] = read([{"prompt": prompts[0], "completion": "A"}, {"prompt": prompts[1], "completion": "B"}], GROUPS)
    assert group["completions"] == ["A", "B"]


def test_capybaras_exchanges_are_a_conversation(read):
    row = {"conversation": [{"input": "Hi", "output": "Yo"}, {"input": "Q", "output": "A"}]}
    assert read([row], SINGLE) == [{"prompt": [user("Hi"), assistant("Yo"), user("Q")], "completion": [assistant("A")]}]


def test_nectars_answers_are_candidates(read):
    row = {"prompt": "Q", "answers": [{"answer": "A", "rank": 1}, {"answer": "B", "rank": 2}]}
    assert read([row], GROUPS, "completions=answers") == [{"prompt": "Q", "completions": ["A", "B"]}]


def test_a_system_column_cant_turn_reasoning_into_the_answer(read):
    row = {"prompt": "Q <think>", "completion": "Hm</think>A"}
    rows = [row | {"system": "S"}, row, {"system": "S", "prompt": "Q", "completion": "A"}]
    error, without_system, _ = read(rows, SINGLE)
    assert "opens a reasoning block" in error
    assert without_system == row
