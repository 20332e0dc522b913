"""The in-process engine against transformers' own forward pass on the CPU. The engine uses a GPU if there is one."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import tiny
from prometheus_reward import Judge
from prometheus_reward.engines import Request, Sampling
from prometheus_reward.engines.local import LocalEngine, attention
from prometheus_reward.engines.local.decoding import draw
from prometheus_reward.engines.local.packed import PackedRunner
from prometheus_reward.engines.tokenizer import Tokenizer, as_tokens
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case
from prometheus_reward.rows import Conversation, tasks_of
from prometheus_reward.runtime import loop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LABELS = [7, 8, 9]
STEM = list(range(10, 40))
PROMPTS = [[*STEM, 50, 51], [*STEM, 50, 60, 61], STEM[:5], [*STEM, 50, 51], [99], [*STEM[:20], *range(70, 95)]]


def engine_of(tiny_model, shape="llama", **options):
    return LocalEngine("tiny", tiny.model(shape, **options).to(DEVICE), Tokenizer(tiny_model))


def requests(prompts):
    return [Request(as_tokens(prompt), seed=sum(prompt)) for prompt in prompts]


@torch.no_grad()
def plain(model, prompts, labels=LABELS):
    return np.array([model(torch.tensor([p])).logits[0, -1].log_softmax(-1)[labels].tolist() for p in prompts])


@pytest.mark.parametrize("shape", tiny.SHAPES)
def test_reads_and_greedy_samples_match_the_plain_model(tiny_model, shape):
    engine, model = engine_of(tiny_model, shape), tiny.model(shape)
    assert isinstance(engine.runner, PackedRunner) == (shape not in ("gemma2", "gpt2"))
    for _ in ("cold", "from the kept prefixes"):
        np.testing.assert_allclose(loop.run(engine.read(requests(PROMPTS), LABELS)), plain(model, PROMPTS), atol=1e-4)
    greedy = Sampling(2, 16, temperature=0, repetition_penalty=1.3)
    for prompt, samples in zip(PROMPTS, loop.run(engine.sample(requests(PROMPTS), greedy)), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False, repetition_penalty=1.3)
        assert [s.tokens + [2] * s.finished for s in samples] == [expected[0, len(prompt) :].tolist()] * 2


@pytest.mark.parametrize("shape", ["llama", "mistral-window"])
def test_samples_ignore_their_batch_and_leave_a_cache_that_reads_right(tiny_model, shape):
    engine, sampling = engine_of(tiny_model, shape), Sampling(3, 30, top_p=0.9)
    engine._ends = set(range(300, 330))  # So that samples end at different steps.
    together = loop.run(engine.sample(requests(PROMPTS), sampling))
    assert len({len(sample.tokens) for samples in together for sample in samples}) > 5
    continued = [p + s.tokens + [5] for p, samples in zip(PROMPTS, together, strict=True) for s in samples]
    before = engine.runner.computed_tokens
    read = loop.run(engine.read(requests(continued), LABELS))
    assert engine.runner.computed_tokens - before <= 2 * len(continued)
    np.testing.assert_allclose(read, plain(tiny.model(shape), continued), atol=1e-4)
    assert [loop.run(engine.sample(requests([prompt]), sampling))[0] for prompt in PROMPTS] == together
    engine.runner.resize(70)  # Room for one sample at a time.
    assert loop.run(engine.sample(requests(PROMPTS), sampling)) == together


@pytest.mark.parametrize("shape", ["llama", "mistral-window"])
def test_a_long_prompt_attends_in_blocks_with_the_same_result(tiny_model, monkeypatch, shape):
    monkeypatch.setattr(attention, "QUERIES_A_CALL", 7)
    read = loop.run(engine_of(tiny_model, shape).read(requests(PROMPTS), LABELS))
    np.testing.assert_allclose(read, plain(tiny.model(shape), PROMPTS), atol=1e-4)


@pytest.fixture(scope="module")
def cramped(tiny_model):
    engine = engine_of(tiny_model)
    engine.runner.resize(24)
    return engine, tiny.model()


@given(st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=12), min_size=1, max_size=8))
def test_eviction_never_changes_a_result(cramped, prompts):
    engine, model = cramped
    np.testing.assert_allclose(loop.run(engine.read(requests(prompts), LABELS)), plain(model, prompts), atol=1e-4)


def test_a_shared_prefix_is_computed_once_across_calls(tiny_model):
    engine = engine_of(tiny_model)
    loop.run(engine.read(requests([[*STEM, 50], [*STEM, 51]]), LABELS))
    loop.run(engine.read(requests([[*STEM, 52, 53]]), LABELS))
    assert engine.runner.computed_tokens == len(STEM) + 4


def test_a_failed_pass_leaves_nothing_half_computed(tiny_model):
    engine = engine_of(tiny_model)
    hook = engine.runner._model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.run(engine.read(requests(PROMPTS), LABELS))
    hook.remove()
    np.testing.assert_allclose(
        loop.run(engine.read(requests(PROMPTS), LABELS)), plain(tiny.model(), PROMPTS), atol=1e-4
    )


def test_overflow_fails_only_its_own_row(tiny_model):
    engine = engine_of(tiny_model, tie_word_embeddings=False)
    engine.runner._model.model.embed_tokens.weight.data[99] = math.nan
    for call in (
        engine.read(requests([[99], STEM]), LABELS),
        engine.sample(requests([[99], [5, 6], STEM]), Sampling(1, 3)),
    ):
        bad, *good = loop.run(call)
        assert isinstance(bad, Failure)
        assert not any(isinstance(each, Failure) for each in good)


def test_top_p_sampling_has_the_right_distribution():
    logits = torch.tensor([0.1, 0.5, 0.05, 0.35]).log().expand(4000, -1)
    counts = Counter(draw(logits, [np.random.default_rng(i) for i in range(4000)], Sampling(1, 1, top_p=0.9)))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx([0.105, 0.526, 0, 0.368], abs=0.02)


def test_a_real_model_matches_its_plain_forward_pass():
    name, answers = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Paris.", "It is Lyon, I think.", "No idea"]
    judge = Judge(name, feedbacks=0, layout="response-last")
    grades = judge.grade(["What is France's capital?"] * 3, answers)
    template = judge.settings.template(Tokenizer(name), "grading")
    [task] = tasks_of(["What is France's capital?"], None, None)
    prompts = [
        template.up_to_label(p.tokens).tolist()
        for p in template.prompts([Case(task, (Conversation.assistant(a),)) for a in answers])
    ]
    expected = np.exp(
        plain(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompts, template.label_ids)
    )
    np.testing.assert_allclose([g.probs for g in grades], expected / expected.sum(1, keepdims=True), atol=1e-4)
