"""The defaults that depend on what model the judge is."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import tokenizers
import transformers
import yaml

import known
import tiny
from json_lines import write_rows
from mock_vllm import MockVLLM
from prometheus_reward import InputError, Judge
from prometheus_reward.audit import fidelity, inputs
from prometheus_reward.backends.lineage import possible_layouts
from prometheus_reward.engines import Tokenizer
from prometheus_reward.judging import connect

FIRST, LATER, NONE = ["prometheus-1", "plain"], ["published", "plain"], ["plain"]
INST = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
LONG = "word " * 2000  # About 6,000 tokens.


def config(architecture, vocabulary, hidden, intermediate, context=32768):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate}
    return {"model_type": architecture, "max_position_embeddings": context, "num_attention_heads": 32, **sizes}


MODELS = {
    "Prometheus 1 7B": (config("llama", 32000, 4096, 11008, 4096), FIRST),
    "Prometheus 1 13B": (config("llama", 32000, 5120, 13824, 4096), FIRST),
    "Prometheus 2 7B": (config("mistral", 32000, 4096, 14336), LATER),
    "Prometheus 2 8x7B": (config("mixtral", 32000, 4096, 14336), LATER),
    "M-Prometheus 3B": (config("qwen2", 151936, 2048, 11008), LATER),
    "M-Prometheus 7B": (config("qwen2", 152064, 3584, 18944), LATER),
    "M-Prometheus 14B": (config("qwen2", 152064, 5120, 13824), LATER),
    "Llama 2 70B": (config("llama", 32000, 8192, 28672, 4096), NONE),
    "Llama 3.1 8B": (config("llama", 128256, 4096, 14336, 131072), NONE),
    "Mistral 7B v0.3": (config("mistral", 32768, 4096, 14336), NONE),
    "Qwen2.5 32B": (config("qwen2", 152064, 5120, 27648), NONE),
    "Qwen3 8B": (config("qwen3", 151936, 4096, 12288, 40960), NONE),
}


@pytest.fixture
def without_weights(tiny_model, tmp_path):
    """A model's folder as the client of its server sees it."""

    def without_weights(model_config, name="judge", template=INST, **stored):
        folder = shutil.copytree(tiny_model, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
        (folder / "config.json").write_text(json.dumps(model_config))
        (folder / "chat_template.jinja").write_text(template)
        if stored:
            (folder / "judge.json").write_text(json.dumps(stored))
        return str(folder)

    return without_weights


def served_settings(model, context=32768, **options):
    with MockVLLM(model, context=context) as server:
        return Judge(url=server.url, **options).settings


def tokenizer_with(folder, size, landmarks):
    tokens = {i: f"t{i}" for i in range(size)} | {i: token for token, i in landmarks.items()}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({token: i for i, token in tokens.items()}, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(str(folder))


@pytest.mark.parametrize("model", MODELS)
def test_the_config_decides_and_not_the_name_of_the_folder(without_weights, tmp_path, monkeypatch, model):
    model_config, lineage = MODELS[model]
    monkeypatch.chdir(tmp_path)
    for name in ("judge", "prometheus-eval/prometheus-13b-v1.0", "Qwen/Qwen3-8B"):
        without_weights(model_config, name)
        assert possible_layouts(name) == lineage
    assert possible_layouts("/on/the/server", Tokenizer("judge")) == lineage


@pytest.mark.parametrize(
    ("size", "landmarks", "lineage"),
    [
        (32000, {"▁[": 518}, FIRST),
        (151665, {"<|im_start|>": 151644}, LATER),
        (151669, {"<|im_start|>": 151644, "<think>": 151667}, NONE),
        (49152, {"<|im_start|>": 1}, NONE),
    ],
    ids=["Llama 2", "Qwen2.5", "Qwen3", "SmolLM2"],
)
def test_without_a_config_the_tokenizer_decides(tmp_path, size, landmarks, lineage):
    assert possible_layouts("/on/the/server", tokenizer_with(tmp_path, size, landmarks)) == lineage


def test_the_real_tokenizer_of_prometheus_2_alone_keeps_its_budget(tmp_path):
    shutil.copy(str(files("mistral_common") / "data" / "tokenizer.model.v1"), tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": true}')
    with pytest.raises(InputError, match="may or may not be a Prometheus"):
        served_settings(str(tmp_path), chat_template=INST)
    settings = served_settings(str(tmp_path), chat_template=INST, layout="published")
    assert (settings.layout, settings.max_length) == ("published", 4096)


@pytest.mark.parametrize(
    ("name", "files_of", "lineage"),
    [
        ("Qwen/Qwen2.5-7B-Instruct", "M-Prometheus 7B", NONE),
        ("meta-llama/Llama-2-7b-chat-hf", "Prometheus 1 7B", NONE),
        ("someone/judge", "Prometheus 2 7B", LATER),
        ("someone/llama-3-prometheus", "Llama 3.1 8B", LATER),
        ("kaist-ai/prometheus-13b-v1.0", "Llama 2 70B", ["prometheus-1"]),
        ("prometheus-eval/prometheus-7b-v2.0", "Prometheus 2 7B", ["published"]),
        ("Unbabel/M-Prometheus-7B", "M-Prometheus 7B", ["published"]),
    ],
)
def test_a_hub_name_tells_what_the_files_cannot(without_weights, name, files_of, lineage):
    assert possible_layouts(name, Tokenizer(without_weights(MODELS[files_of][0]))) == lineage


@pytest.mark.parametrize("model", ["Prometheus 2 7B", "M-Prometheus 7B"])
def test_a_folder_that_could_be_either_must_be_told_apart(without_weights, model):
    folder = without_weights(MODELS[model][0])
    for connecting in (lambda: served_settings(folder), lambda: Judge(folder).settings):  # It has no weights to load.
        with pytest.raises(InputError, match=r"--layout.* published if it is one, and to plain if not.*judge\.json"):
            connecting()
    plain = served_settings(without_weights(MODELS[model][0], "stored", layout="plain"))
    assert plain == served_settings(folder, layout="plain")
    assert (plain.layout, plain.max_length) == ("plain", 32768)


def test_a_llama_2_with_another_chat_format_is_no_prometheus(without_weights):
    folder = without_weights(MODELS["Prometheus 1 7B"][0], template=tiny.CHAT_TEMPLATE)
    assert served_settings(folder).layout == "plain"


@pytest.mark.parametrize(
    ("model", "context", "budget"),
    [
        ("Prometheus 2 7B", 32768, 4096),
        ("M-Prometheus 7B", 32768, 4096),
        ("Prometheus 2 7B", 3000, 3000),
        ("Llama 3.1 8B", 131072, 32768),
        ("Llama 3.1 8B", 8192, 8192),
        ("Llama 3.1 8B", 3000, 3000),
    ],
)
def test_the_budget(without_weights, caplog, model, context, budget):
    assert served_settings(without_weights(MODELS[model][0]), context, layout="published").max_length == budget
    assert ("context is only" in caplog.text) == (context < 4096)


@pytest.mark.parametrize(
    ("model_config", "context"),
    [
        (MODELS["Prometheus 2 7B"][0], 32768),  # It may be a Mistral.
        (MODELS["Qwen3 8B"][0], 32768),
        (config("llama", 49152, 2048, 8192, 8192), 8192),
        ({"model_type": "gpt_bigcode", "n_positions": 8192}, 8192),
        ({"model_type": "gemma3", "text_config": {"max_position_embeddings": 16384}}, 16384),
        ({"model_type": "not_invented_yet"}, 4096),
    ],
)
def test_serve_has_room_for_the_budget(run, without_weights, model_config, context):
    ran = run("prometheus-reward", "serve", "--judge", without_weights(model_config), "--dry-run")
    assert f"--max-model-len {context} " in ran.out


def test_a_long_answer_is_read_by_a_judge_with_the_context_for_it(tmp_path):
    model = tiny.save(tmp_path, max_position_embeddings=16384)
    assert Judge(model, feedbacks=0).grade(["Q"], [LONG])[0].error is None
    assert "too long" in Judge(model, feedbacks=0, max_length=4096).grade(["Q"], [LONG])[0].error
    with known.server(model, context=16384) as server:
        [ranking] = Judge(url=server.url).rank(["Q"], [["quality 1", f"quality 5 {LONG}"]])
    assert ranking.best == 1


def test_judgments_made_under_the_smaller_budget_are_found(tiny_model, tmp_path):
    with known.hashed_server(tiny_model, context=16384, fingerprint="same") as server:
        options = {"url": server.url, "feedbacks": 2, "cache": tmp_path / "cache.sqlite"}
        grades = Judge(max_length=4096, **options).grade(["Q"], ["A"])
        seen = server.prompts_seen
        judge = Judge(**options)
        assert (judge.settings.max_length, judge.grade(["Q"], ["A"]), server.prompts_seen) == (16384, grades, seen)


def test_prometheus_1_is_asked_in_its_own_words(without_weights):
    with known.server(without_weights(MODELS["Prometheus 1 13B"][0]), log=[]) as server:
        judge = Judge(url=server.url, feedbacks=0, layout="prometheus-1")
        judge.grade(["Q", "Q"], ["<</SYS>>", "A"], references=[None, "Gold"])
        judge.compare(["Q"], ["One"], ["Two"])
    assert len(known.prompts(server)) == 4
    for prompt in known.prompts_and_decoys(server):
        assert prompt.startswith("[INST] <<SYS>>\nYou are a fair evaluator language model.\n<</SYS>>\n\n###Task Desc")
        assert prompt.count("<</SYS>>") == 1
        assert 'as follows: "Feedback: (write a feedback for criteria) [RESULT]' in prompt


def test_options_and_stored_settings_win(without_weights):
    first, llama_3 = MODELS["Prometheus 1 7B"][0], MODELS["Llama 3.1 8B"][0]
    from_sft = json.loads(Path("tests/released/0.1.0/sft/judge.json").read_text()) | {"layout": "published"}
    assert served_settings(without_weights(first, "named"), layout="published").layout == "published"
    assert served_settings(without_weights(first, "trained", **from_sft)).layout == "published"
    assert served_settings(without_weights(llama_3, "partial", feedbacks=1)).layout == "plain"
    assert served_settings(without_weights(llama_3, "stored", max_length=4096)).max_length == 4096
    assert served_settings(without_weights(llama_3, "given"), 131072, max_length=50000).max_length == 50000


def test_a_merge_writes_the_budget_that_its_experts_have(run, tmp_path):
    experts = [tiny.save(tmp_path / str(seed), seed=seed, max_position_embeddings=16384) for seed in (1, 2)]
    for expert in experts:
        Path(expert, "judge.json").write_text('{"feedbacks": 0}')
    assert run("prometheus-train", "merge", *experts, "-o", tmp_path / "merged").status == 0
    assert json.loads((tmp_path / "merged/judge.json").read_text())["max_length"] == 16384


@pytest.mark.parametrize(("model", "own_layout"), [("Prometheus 1 7B", "prometheus-1"), ("Qwen3 8B", "plain")])
def test_the_audit_times_a_judge_against_its_own_layout(without_weights, tmp_path, model, own_layout):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": text} for text in "AB"])
    with MockVLLM(without_weights(MODELS[model][0], layout=own_layout)) as server:
        timed = fidelity.measure(connect(Judge(url=server.url)), [inputs.load(str(rows)).responses], seed=0)["settings"]
    assert next(iter(timed)) == f"--feedbacks 3 --layout {own_layout}"
    assert f"--feedbacks 0 --layout {own_layout}" in timed
    assert {flags.split()[-1] for flags in timed} == {own_layout, "published", "response-last"}


def test_the_gpu_recipe_has_the_makers_batch():
    recipe = yaml.safe_load(Path("configs/sft-gpu.yaml").read_text())
    assert recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"] == 64
