"""A job against a server starts without transformers, and has the tokens that transformers gives."""

import json
import shutil
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import policies
from benchmarks import loads
from json_lines import write_rows
from mock_vllm import MockVLLM, even_probs
from prometheus_reward import InputError
from prometheus_reward.backends.encoding import as_chat
from prometheus_reward.engines import Tokenizer, hub, tokenizer_cache
from prometheus_reward.runtime import default_path, digest

HEAVY = {"torch", "transformers", "trl", "datasets", "pandas", "scipy", "matplotlib"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOBS = """
import sys
from prometheus_reward import Judge
from prometheus_reward.cli import app

url, folder = sys.argv[1:]
for number, job in enumerate(
    ["score one.jsonl", "score one.csv", "compare two.jsonl", "best-of-n many.jsonl", "pairs many.jsonl --min-gap 0"]
):
    app([*job.split(), "-o", f"{folder}/{number}.jsonl", "--url", url, "--no-cache"], standalone_mode=False)
assert Judge(url=url).grade(["Q"], ["A"])[0].score
print(*{name.partition(".")[0] for name in sys.modules})
"""
PIECES = [*"ab \n\t.1é数🙂▁", "  ", "<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "[INST]", "<tool>"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join)


@contextmanager
def process(*, may_load):
    """One that hasn't imported transformers. Without `may_load`, any use of transformers fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer_cache, "sys", types.SimpleNamespace(modules={}))
        if not may_load:
            patch.setitem(sys.modules, "transformers", None)
        yield


def opening(source, **options):
    tokenizer = Tokenizer(str(source), **options)
    return tokenizer.encode_opening(as_chat(tokenizer, [{"role": "user", "content": "Hello there"}])).tolist()


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def test_later_jobs_import_nothing_heavy_and_send_the_same_prompts(tmp_path):
    write_rows(tmp_path / "one.jsonl", [{"prompt": "Q", "completion": "  An <s> answer."}])
    (tmp_path / "one.csv").write_text("prompt,completion\nQ,A\n")
    write_rows(tmp_path / "two.jsonl", [{"prompt": "Q", "completion_a": "A", "completion_b": "B"}])
    write_rows(tmp_path / "many.jsonl", [{"prompt": "Q", "completions": ["A", "B", "C"]}])

    def imports_and_prompts(server, name):
        (tmp_path / name).mkdir()
        server.log = []
        output = subprocess.check_output([sys.executable, "-c", JOBS, server.url, name], cwd=tmp_path, text=True)
        return set(output.split()), sorted(prompt for _, body in server.log for prompt in body["prompt"])

    def probs(prompt, labels):
        """Uneven, so that there is a pair."""
        *others, last = even_probs(prompt, labels)
        return [*others, last * (1 + sum(prompt) % 100) / 100]

    with MockVLLM(loads.mistral_tokenizer(), probs) as server:
        _, first_prompts = imports_and_prompts(server, "first")
        imports, prompts = imports_and_prompts(server, "second")
    assert imports & HEAVY == set()
    assert prompts == first_prompts != []


def mistral_with(**config):
    """As on the hub, with a tokenizer.json. transformers rebuilds the tokenizer from that and the config."""
    folder = Path(loads.mistral_tokenizer())
    Tokenizer(str(folder)).pretrained.backend_tokenizer.save(str(folder / "tokenizer.json"))
    transformers.MistralConfig().save_pretrained(folder)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **tokens, **config}))
    return str(folder)


def llama_with(**config):
    folder = mistral_with(**config)
    transformers.LlamaConfig().save_pretrained(folder)
    return folder


SOURCES = {
    "SentencePiece alone": loads.mistral_tokenizer,
    "Mistral": lambda: mistral_with(legacy=True),
    "no prefix space": lambda: llama_with(legacy=False, add_prefix_space=False, extra_special_tokens=["<tool>"]),
    "split controls": lambda: llama_with(legacy=True, split_special_tokens=True),
    "SmolLM2": lambda: SMOL,
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_stored_tokenizer_gives_the_tokens_of_transformers(name):
    source = SOURCES[name]()
    with process(may_load=True):
        pretrained = Tokenizer(source).pretrained
        opening(source)
    with process(may_load=False):
        stored = Tokenizer(source)
    assert stored.vocabulary() == pretrained.get_vocab()
    assert digest(stored._text_only.to_str().encode()) == digest(pretrained.backend_tokenizer.to_str().encode())

    @given(texts)
    def check(text):
        with_controls = pretrained.encode(f"a{text}", add_special_tokens=False)
        as_text = pretrained.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert stored.encode_opening(f"a{text}").tolist() == with_controls
        assert stored.encode_opening(f"{pretrained.bos_token}a{text}").tolist() == [
            pretrained.bos_token_id,
            *with_controls,
        ]
        assert stored.encode(text).tolist() == as_text
        assert stored.decode(with_controls) == pretrained.backend_tokenizer.decode(with_controls)

    check()
    assert "pretrained" not in vars(stored)


def test_every_chat_template_is_rendered_once(tmp_path):
    policies.tokenizer("qwen3").save_pretrained(tmp_path / "model")

    def openings():
        return [opening(tmp_path / "model", chat_template=template) for template in policies.TEMPLATES.values()]

    with process(may_load=True):
        expected = openings()
    with process(may_load=False):
        assert openings() == expected
    assert len(set(map(tuple, expected))) > 10


def test_an_edited_file_is_seen(folder):
    with process(may_load=True):
        before = opening(folder)
        (folder / "chat_template.jinja").write_text("New {{ messages[0].content }}")
        after_template = opening(folder)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "Hello there"}))
        after_config = opening(folder)
    assert before != after_template != after_config == opening(folder)


def test_files_that_change_during_the_load_are_not_stored(folder):
    template = folder / "chat_template.jinja"
    original, expected = template.read_text(), opening(folder)
    with process(may_load=True):
        tokenizer = Tokenizer(str(folder))
        template.write_text("New {{ messages[0].content }}")
        as_chat(tokenizer, [{"role": "user", "content": "Hello there"}])
        template.write_text(original)
        assert opening(folder) == expected


def test_another_version_of_transformers_loads_again(folder, monkeypatch):
    with process(may_load=True):
        opening(folder)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    with process(may_load=False), pytest.raises(ImportError):
        opening(folder)


def entries():
    return list(default_path().parent.glob("*.tokenizers/*"))


@pytest.mark.parametrize("damage", [lambda data: data.replace(b"Hello", b"Jello"), lambda data: data[:40], bytes.upper])
def test_a_damaged_entry_is_replaced(folder, damage):
    with process(may_load=True):
        expected = opening(folder)
        for path in entries():
            path.write_bytes(damage(path.read_bytes()))
        assert opening(folder) == expected
    with process(may_load=False):
        assert opening(folder) == expected


def test_a_cache_that_cant_be_written_only_costs_time(folder, monkeypatch):
    expected = opening(folder)
    monkeypatch.setenv("PROMETHEUS_REWARD_CACHE", str(folder / "config.json" / "under a file" / "cache.sqlite"))
    with process(may_load=True):
        assert opening(folder) == expected


def test_a_read_only_cache_is_still_read(folder):
    with process(may_load=True):
        expected = opening(folder)
    cache_folder = entries()[0].parent
    cache_folder.chmod(0o500)
    with process(may_load=False):
        assert opening(folder) == expected
    with process(may_load=True):
        assert opening(folder, chat_template="New {{ messages[0].content }}") != expected
    cache_folder.chmod(0o700)


def test_writers_at_the_same_time_leave_one_whole_entry(folder):
    def stored(compute):
        return tokenizer_cache.TokenizerCache(str(folder), None).get("question", compute)

    results = [str(i) * 100_000 * i for i in range(1, 9)]
    with process(may_load=False), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda result: stored(lambda: result), results)) <= set(results)
        assert stored(pytest.fail) in results
    assert len(entries()) == 1


def test_the_cache_stays_within_its_size(folder, monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "_MAX_BYTES", 3500)
    with process(may_load=False):
        cache = tokenizer_cache.TokenizerCache(str(folder), None)
    for question in range(10):
        cache.get(question, lambda: "x" * 1000)
    assert len(entries()) == 3


@pytest.mark.parametrize("name", ["config.json", "judge.json"])
def test_a_models_files_are_found_where_transformers_finds_them(tiny_model, name):
    for model in (tiny_model, SMOL):
        expected = transformers.utils.cached_file(model, name, _raise_exceptions_for_missing_entries=False)
        assert hub.model_file(model, name) == (expected and Path(expected))
    with pytest.raises(InputError, match="Give a model's folder or its hub name"):
        hub.model_file("/no/such/folder", name)
