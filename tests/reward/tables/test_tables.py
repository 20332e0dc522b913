"""Files as users really save them."""

import csv
import gzip
import io
import json
import math

import datasets
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from prometheus_reward import InputError
from prometheus_reward.rows import ColumnMap
from prometheus_reward.tables import Columns, open_table, write_table
from prometheus_reward.tables.text_formats import parse_json_array

TYPED = ["007", "None", "1.50", "2024-01-05", "NaN", 'a, "b"; c\td\n\né', " padded "]
ROWS = [{"prompt": "Q", "completion": text} for text in TYPED]
COLUMNS = Columns([["prompt", "completion"]])


def as_csv(rows=ROWS, separator=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(path, columns=COLUMNS, **options):
    return [row.error or row.values for row in open_table(str(path), columns, **options).rows]


JSON_LINES = "".join(json.dumps(row) + "\r\n\r\n" for row in ROWS)
FILES = {
    "lines.jsonl": JSON_LINES.encode("utf-8-sig"),
    "lines.json": JSON_LINES.encode(),
    "lines.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "array.JSON": json.dumps(ROWS, indent=2).encode("utf-16"),
    "plain.csv": as_csv().encode(),
    "excel.csv": ("sep=;\r\nMy prompts, final\r\n\r\n" + as_csv(separator=";") + ";\r\n").encode("utf-8-sig"),
    "unicode.txt": as_csv(separator="\t", header=(" Prompt", "COMPLETION")).encode("utf-16"),
    "tabs.tsv": as_csv(separator="\t").encode(),
    "fenced.csv": f"```csv\n{as_csv()}```\n".encode(),
    "LOUD.CSV.GZ": gzip.compress(as_csv().encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_text_stays_as_typed(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == ROWS


def test_parquet_and_saved_datasets(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == ROWS
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, test=whole.take(1)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", split="test") == ROWS[:1]
    with pytest.raises(InputError, match="splits train, test"):
        read(tmp_path / "saved")


def test_a_hub_dataset_is_asked_for_with_its_subset_and_split(monkeypatch):
    hub = {("org/name", "small", "test"): datasets.Dataset.from_list(ROWS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert read("org/name", split="test", subset="small") == ROWS


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12), min_size=1, max_size=4))
def test_any_text_survives_every_format(tmp_path_factory, texts):
    rows, folder = [{"prompt": "Q", "completion": text} for text in texts], tmp_path_factory.mktemp("rows")
    (folder / "rows.csv").write_bytes(as_csv(rows).encode())
    write_table(rows, folder / "rows.jsonl")
    write_table(rows, folder / "rows.parquet")
    assert [read(path) for path in folder.iterdir()] == [rows] * 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"prompt": "Q", "completion": "A"}\n{"prompt": \n{"prompt": "Q", "completion": "A"}', "JSON"),
        ("a.csv", b"prompt,completion\nQ,A\nQ,well, yes\nQ,A\n", "3 cells for 2 columns"),
        ("a.csv", b"prompt,completion\nQ,A\nQ,caf\xe9\nQ,A\n", "UTF-8"),
        ("a.csv", b'prompt,completion\nQ,A\nQ,"so" it goes\nQ,A\n', "quotes"),
    ],
)
def test_a_bad_row_costs_only_itself(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    first, bad, last = open_table(str(tmp_path / name), COLUMNS).rows
    assert cause in bad.error
    assert bad.position == ("line 2" if name == "a.jsonl" else "line 3")
    assert first.values == last.values == {"prompt": "Q", "completion": "A"}


def test_a_quote_that_swallows_other_rows_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nQ,"open\nQ,A\nQ,B\n')
    with pytest.raises(InputError, match="from line 2 to line 4"):
        read(tmp_path / "a.csv")


def test_a_stray_quote_in_an_unquoted_tsv_is_refused(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\nQ\t"open\nR\tA\nS\tclosed"\n')
    with pytest.raises(InputError, match="swallows"):
        read(tmp_path / "a.tsv")


def test_a_header_inside_a_cell_is_only_text(tmp_path):
    rows = [{"prompt": "Q", "completion": "Use:\nprompt,completion,reference\na,b,c"}]
    (tmp_path / "a.csv").write_bytes(as_csv(rows).encode())
    assert read(tmp_path / "a.csv") == rows


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('```\nprompt\n"Run:\n```\nls\n```"\n```\n', ["Run:\n```\nls\n```"]),
        ("prompt\nQ\n```\n", ["Q", "```"]),
    ],
)
def test_only_a_fence_around_the_table_is_left_out(tmp_path, content, prompts):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv", Columns([["prompt"]])) == [{"prompt": prompt} for prompt in prompts]


def test_positions_count_titles_and_line_breaks_in_cells(tmp_path):
    (tmp_path / "a.csv").write_text('Title\n\nprompt,completion\nQ,"two\nlines"\n\nQ,A\n')
    assert [row.position for row in open_table(str(tmp_path / "a.csv"), COLUMNS).rows] == ["line 4", "line 7"]


def test_a_long_json_array_is_read_whole_with_its_numbers(tmp_path):
    rows = [{"prompt": "é" * 100_000, "completion": number} for number in (0.1, 2**70, 3)]
    (tmp_path / "a.json").write_bytes(json.dumps(rows, ensure_ascii=False).encode())
    assert read(tmp_path / "a.json") == rows


def test_other_column_names(tmp_path):
    (tmp_path / "a.csv").write_text("query;completion\nQ;A\n")
    with pytest.raises(InputError, match=r"Its columns are: query, completion\. Map one with --column prompt="):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", Columns(COLUMNS.forms, ColumnMap({"prompt": "query"}))) == [
        {"prompt": "Q", "completion": "A"}
    ]


def test_parquet_takes_a_column_that_fills_late(tmp_path):
    write_table([{"a": None}] * 5000 + [{"a": "late", "b": 1}], tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist()[-2:] == [
        {"a": None, "b": None},
        {"a": "late", "b": 1},
    ]


DEEP = {"just too deep": "[" * 500 + "]" * 500, "far too deep": "[" * 100_000 + "]" * 100_000}


@pytest.mark.parametrize("deep", DEEP)
def test_an_odd_row_in_a_json_array_costs_only_itself(tmp_path, deep):
    cells = ['"],}{\\\\"', "NaN", '"x\\ud800"', '"x\\udc00"', DEEP[deep], '"caf\udce9"', '"last"']
    items = ", ".join(f'{{"prompt": "Q", "completion": {cell}}}' for cell in cells)
    (tmp_path / "a.json").write_bytes(f"[{items}]\n".encode(errors="surrogateescape"))
    first, nan, high, low, too_deep, latin, last = read(tmp_path / "a.json")
    assert [row["completion"] for row in (first, high, low, last)] == ["],}{\\", "x\ud800", "x\udc00", "last"]
    assert math.isnan(nan["completion"])
    assert "nested too deeply" in too_deep
    assert "UTF-8" in latin


@pytest.mark.parametrize("end", ["", ', {"prompt": "open]', ', {"prompt": }]', "] []", '{"prompt": "R"}]'])
def test_a_broken_json_array_is_refused(tmp_path, end):
    (tmp_path / "a.json").write_text('[{"prompt": "Q", "completion": "A"}' + end)
    with pytest.raises(InputError, match="The JSON is invalid after row"):
        read(tmp_path / "a.json")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([7.5, 1.0]) | st.text('a1"\\,]}', max_size=3),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("abc"), values, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, max_size=4), st.integers(1, 9))
def test_a_json_array_may_arrive_in_any_pieces(values, size):
    rows = [{"value": value} for value in values]
    text = json.dumps(rows, indent=1)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert [record for _, record in parse_json_array(pieces)] == rows


@settings(max_examples=200)
@given(st.lists(JSON_VALUES, min_size=1, max_size=4))
def test_any_json_values_survive_parquet(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("rows") / "out.parquet"
    write_table([{"value": value} for value in values], path)
    assert read(path, Columns([["value"]])) == [{"value": value} for value in values]


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ({"a": 1}, {"b": 2}),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 7}, {"a": 7.5}),
        ({}, {}),
        (["list"], "text"),
        ("12", 12),
        (2**60 + 1, 0.5),
    ],
)
def test_a_late_row_of_another_type_changes_no_value_in_parquet(tmp_path, early, late):
    rows = [{"value": early}] * 2048 + [{"value": late}]
    write_table(rows, path := tmp_path / "out.parquet")
    assert json.dumps(read(path, Columns([["value"]]))) == json.dumps(rows)
    assert list(datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path)))[-2:] == [rows[0], rows[-1]]


def test_uniform_chats_stay_typed_in_parquet(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in "QR"]
    write_table(rows, tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == rows


def test_json_inside_a_parquet_list_is_decoded(tmp_path):
    rows = [{"value": [{"a": 1}, {"b": "2"}]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", Columns([["value"]])) == rows
