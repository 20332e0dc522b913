"""The in-process engine against transformers' own forward pass on the CPU. The engine uses a GPU if there is one."""

import copy
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import tiny
from prometheus_reward import Judge
from prometheus_reward.backends import Settings, TokenBackend, encoder_for
from prometheus_reward.engines import Request, Sampling
from prometheus_reward.engines.local import LocalEngine, can_pack, decoding, flash, forward, packed, pool, sdpa
from prometheus_reward.engines.local.attention import Plan
from prometheus_reward.engines.local.decoding import PromptGroup, draw
from prometheus_reward.engines.local.packed import PackedRunner
from prometheus_reward.engines.tokenizer import Tokenizer, as_tokens
from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.prompts import Case
from prometheus_reward.rows import answer_of, tasks_of
from prometheus_reward.runtime import loop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
PACKED_SHAPES = [shape for shape in tiny.SHAPES if shape != "gpt2"]
LABELS = [7, 8, 9]
STEM = list(range(10, 40))
PROMPTS = [[*STEM, 50, 51], [*STEM, 50, 60, 61], STEM[:5], [*STEM, 50, 51], [99], [*STEM[:20], *range(70, 95)]]


def engine_of(tiny_model, shape="llama", dtype=torch.float32, **options):
    return LocalEngine("tiny", tiny.model(shape, **options).to(DEVICE, dtype), Tokenizer(tiny_model))


def rounded_to(model, dtype):
    """Unlike `model.to`, this leaves the rotary frequencies in float32, as loading does."""
    rounded = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=dtype).eval()
    rounded.load_state_dict(model.state_dict())
    return rounded


def requests(prompts):
    return [Request(as_tokens(prompt), seed=sum(prompt)) for prompt in prompts]


@torch.no_grad()
def plain(model, prompts, labels=LABELS):
    return np.array([model(torch.tensor([p])).logits[0, -1].log_softmax(-1)[labels].tolist() for p in prompts])


@pytest.mark.parametrize("shape", tiny.SHAPES)
def test_reads_and_greedy_samples_match_the_plain_model(tiny_model, shape):
    engine, model = engine_of(tiny_model, shape), tiny.model(shape)
    assert isinstance(engine.runner, PackedRunner) == (shape in PACKED_SHAPES)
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


def flash_by_definition(query, keys, values, query_starts, key_starts, most_queries, most_keys, **options):
    """What the FlashAttention operator computes, for machines that can't run it."""
    keys, values = (each.repeat_interleave(query.size(1) // each.size(1), dim=1) for each in (keys, values))
    visible = torch.zeros(len(query), len(keys), dtype=torch.bool)
    spans = zip(query_starts, query_starts[1:], key_starts, options["seqused_k"], strict=False)
    for start, end, key_start, count in spans:
        assert end - start <= most_queries
        assert count <= most_keys
        span = torch.ones(end - start, count, dtype=torch.bool)
        if options["is_causal"]:
            span = span.tril(count - len(span))
        if options["window_size_left"] is not None:
            span = span.triu(count - len(span) - options["window_size_left"])
        visible[start:end, key_start : key_start + count] = span
    scores = (torch.einsum("qhd,khd->hqk", query, keys) * options["scale"]).masked_fill(~visible, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


# Three cohorts. The first is past the sliding windows, and the last has just begun.
GROUPS = [
    PromptGroup(prompt, [list(range(200 + i, 200 + i + age)) for i in range(3)], max_new_tokens=17)
    for prompt, age in zip(PROMPTS, [14, 3, 3, 0, 0, 0], strict=True)
]


@torch.inference_mode()
def worst_error(runner, model):
    """Against the plain model, over prefills and 16 steps of samples that begin and end at different times."""
    long = [[*STEM, *range(100 + i, 400)] for i in range(2)]
    assert sum(map(len, long)) > forward.MAX_TOKENS
    pairs = []
    for prompts in (PROMPTS, PROMPTS, long):
        pairs += zip(prompts, torch.cat(list(runner.next_logits(prompts))), strict=True)
    texts = dict(enumerate(group.prompt + written for group in GROUPS for written in group.written))
    steps = runner.steps(GROUPS)
    pairs += zip(texts.values(), next(steps), strict=True)
    for step in range(16):
        tokens = {sample: 100 + 20 * sample + step for sample in texts if (sample + 12) % 18 >= step}
        texts = {sample: texts[sample] + [token] for sample, token in tokens.items()}
        pairs += list(zip(texts.values(), steps.send(tokens), strict=True))[step % 3 :: 3]
    expected = torch.stack([model(torch.tensor([text])).logits[0, -1] for text, _ in pairs])
    errors = torch.stack([logits for _, logits in pairs]).cpu() - expected
    return (errors.norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize("shape", ["llama", "qwen2-window", "phi"])
@pytest.mark.parametrize("kernels", ["sdpa", "flash"])
def test_every_step_has_the_plain_models_logits(shape, kernels, monkeypatch):
    if kernels == "flash":
        monkeypatch.setattr(flash, "supports", lambda *_: True)
        monkeypatch.setattr(torch.ops.aten._flash_attention_forward, "default", flash_by_definition)
    assert worst_error(PackedRunner(tiny.model(shape)), tiny.model(shape)) < 1e-5


def test_gemma_2s_scores_are_capped_even_where_there_is_flash_attention(monkeypatch):
    monkeypatch.setattr(flash, "supports", lambda *_: True)
    assert worst_error(PackedRunner(tiny.model("gemma2")), tiny.model("gemma2")) < 1e-5
    uncapped = tiny.model("gemma2", attn_logit_softcapping=None)
    assert not np.allclose(plain(uncapped, PROMPTS), plain(tiny.model("gemma2"), PROMPTS), atol=1e-3)


@pytest.mark.parametrize("shape", ["qwen2", "phi", "olmo2"])
def test_the_faster_layers_keep_the_biases_and_the_norms_weights(shape):
    model = tiny.model(shape)
    for weight in model.parameters():
        if weight.dim() == 1:  # They start out as all zeros or all ones.
            weight.data += 0.1 * torch.randn_like(weight)
    packed = copy.deepcopy(model)
    assert worst_error(PackedRunner(packed), model) < 1e-5
    assert isinstance(packed.lm_head, torch.nn.Linear) != forward.supports_onednn(model)


def test_a_model_with_an_adapter_matches_its_plain_forward_pass():
    model = tiny.model()
    model.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=True))
    assert worst_error(PackedRunner(copy.deepcopy(model).eval()), model.eval()) < 1e-5


@pytest.mark.parametrize("shape", ["qwen2-window", "mixtral"])
def test_bfloat16_without_flash_attention_is_close_to_the_plain_model(shape):
    options = {"num_experts_per_tok": 4} if shape == "mixtral" else {}
    model = tiny.model(shape, **options)
    assert worst_error(PackedRunner(rounded_to(model, torch.bfloat16)), model) < 0.05


def rounds_of(engine, monkeypatch):
    """Records the groups of every round."""
    rounds, steps = [], engine.runner.steps
    monkeypatch.setattr(engine.runner, "steps", lambda groups: rounds.append(groups) or steps(groups))
    return rounds


@pytest.mark.parametrize("shape", ["llama", "qwen2-window"])
@pytest.mark.parametrize("capacity", [120, 1000])
def test_samples_that_outgrow_their_room_wait_and_still_match_generate(tiny_model, monkeypatch, shape, capacity):
    monkeypatch.setattr(decoding, "ROUND_TOKENS", 5)
    engine, model = engine_of(tiny_model, shape), tiny.model(shape)
    engine.runner.resize(capacity)
    rounds, greedy = rounds_of(engine, monkeypatch), Sampling(2, 23, temperature=0, repetition_penalty=1.3)
    for prompt, samples in zip(PROMPTS, loop.run(engine.sample(requests(PROMPTS), greedy)), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=23, do_sample=False, repetition_penalty=1.3)
        assert [s.tokens + [2] * s.finished for s in samples] == [expected[0, len(prompt) :].tolist()] * 2
    assert engine.runner.capacity == capacity
    assert len(rounds[0]) > capacity // (45 + 2 * 23) or len(rounds[0]) == len(PROMPTS)
    assert (len(rounds) == 5) == (capacity == 1000)


def test_waiting_prompts_take_the_place_of_samples_that_end(tiny_model, monkeypatch):
    engine, sampling = engine_of(tiny_model), Sampling(2, 200, top_p=0.9, repetition_penalty=1.03)
    engine._ends = set(range(300, 330))
    prompts = [[*STEM, 100 + i] for i in range(24)]
    at_once = loop.run(engine.sample(requests(prompts), sampling))
    engine.forget()
    monkeypatch.setattr(decoding, "_MAX_SAMPLES", 8)
    rounds, before = rounds_of(engine, monkeypatch), engine.runner.computed_tokens
    assert loop.run(engine.sample(requests(prompts), sampling)) == at_once
    assert sum(groups[0].num_written > 0 and groups[-1].num_written == 0 for groups in rounds) > 3
    written = sum(len(sample.tokens) for samples in at_once for sample in samples)
    assert engine.runner.computed_tokens - before <= len(STEM) + len(prompts) + written


def test_a_judges_batch_keeps_no_room_for_critiques_that_reach_the_limit(tiny_model, monkeypatch):
    engine, settings = engine_of(tiny_model), Settings(3, "published", discount_appeals=False)
    engine._ends = set(range(300, 400))
    engine.runner.resize(2 * 3 * settings.max_feedback_tokens + 4000)
    rounds, judge = rounds_of(engine, monkeypatch), ConnectedJudge(TokenBackend(engine), settings)
    [task] = tasks_of(["Name a number."], None, None)
    loop.run(judge.grade([(task, answer_of(f"It is {i}.", None)) for i in range(5)]))
    assert [len(groups) for groups in rounds] == [5]


def test_a_long_prompt_doesnt_pad_short_ones():
    lengths, ages = [50, 10, 11, 12, 900, 905], [7, 0, 0, 0, 0, 0]
    assert list(packed.split_into_cohorts(lengths, ages, 20)) == [range(1), range(1, 4), range(4, 6)]
    assert list(packed.split_into_cohorts(lengths, ages, math.inf)) == [range(1), range(1, 6)]


def spread(model, devices):
    """As `from_pretrained` does for a device map, with a layer on each device."""
    first, last = devices[0], devices[-1]
    ends = {"model.embed_tokens": first, "model.rotary_emb": last, "model.norm": last, "lm_head": last}
    layers = {f"model.layers.{i}": device for i, device in enumerate(devices)}
    return dispatch_model(model, ends | layers, main_device=first)


class IndicesStayOnTheirGPU(TorchDispatchMode):
    """A rule of real GPUs that fake tensors leave out."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.index.Tensor:
            tensor, indices = arguments
            assert {each.device.index for each in indices if each is not None} <= {None, tensor.device.index}
        return operator(*arguments, **options or {})


def move_fake_tensor(module, name, device, **_):
    """accelerate's own function can't make a fake parameter."""
    owner, _, name = name.rpartition(".")
    owner = module.get_submodule(owner)
    tensors = owner._parameters if name in owner._parameters else owner._buffers
    tensors[name] = torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device=device)


@pytest.mark.parametrize("kernels", ["sdpa", "flash"])
def test_a_spread_model_mixes_no_tensors_of_two_gpus(kernels, monkeypatch):
    """Fake tensors have a device and a shape but no values, and refuse to meet those of another device."""
    monkeypatch.setattr(flash, "supports", lambda *_: kernels == "flash")
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", move_fake_tensor)
    monkeypatch.setattr(pool, "_affordable_bytes", lambda device: [4 * 10**6, 6 * 10**6][device.index])
    gpus = ["lazy:0", "lazy:1", "lazy:1"]  # Without CUDA, torch can't index even a fake tensor on a GPU.
    config = tiny.model("mixtral", num_hidden_layers=3).config
    with FakeTensorMode(allow_non_fake_inputs=True), IndicesStayOnTheirGPU(), torch.no_grad():
        model = spread(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), gpus)
        runner = PackedRunner(model)
        steps = runner.steps(GROUPS)
        all_logits = [*runner.next_logits(PROMPTS), next(steps), steps.send({0: 5, 4: 6, 5: 7, 17: 8})]
    assert [(len(logits), logits.device.index) for logits in all_logits] == [(6, 0), (18, 0), (4, 0)]
    assert [(len(part), part.device.index) for part in runner._pool.parts] == [(1, 0), (2, 1)]
    assert runner.capacity == 3 * 10**6 // (2 * 2 * 16 * 2)


def test_a_pool_in_parts_gives_the_plain_models_logits():
    runner = PackedRunner(tiny.model("qwen2-window", num_hidden_layers=3))
    runner._pool._layers_on = {torch.device("cpu"): [0, 2], torch.device("cpu", 0): [1]}
    assert worst_error(runner, tiny.model("qwen2-window", num_hidden_layers=3)) < 1e-5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_a_model_on_two_gpus_has_the_plain_models_logits(dtype, noise):
    model = tiny.model("mixtral", num_experts_per_tok=4)
    assert worst_error(PackedRunner(spread(rounded_to(model, dtype), ["cuda:0", "cuda:1"])), model) < noise


@needs_gpu
@pytest.mark.parametrize("shape", PACKED_SHAPES)
@pytest.mark.parametrize(("dtype", "noise"), [(torch.bfloat16, 0.05), (torch.float16, 0.006)])
def test_16_bit_kernels_have_the_plain_models_logits(shape, dtype, noise):
    # With every expert chosen, rounding can't change the choice.
    options = {"num_experts_per_tok": 4} if shape in ("mixtral", "qwen3-moe") else {}
    model = tiny.model(shape, **options)
    for name, weight in model.named_parameters():
        if "norm" in name:  # They start out all alike, which would hide a norm that lost its weights.
            weight.data += 0.1 * torch.randn_like(weight)
    assert worst_error(PackedRunner(rounded_to(model, dtype).cuda()), model) < noise


@needs_gpu
def test_a_policy_can_use_the_gpu_meanwhile(tiny_model):
    engine, sampling = engine_of(tiny_model, dtype=torch.bfloat16), Sampling(3, 40, top_p=0.9)
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as thread:
        sampled, draws = thread.submit(loop.run, engine.sample(requests(PROMPTS), sampling)), []
        while not sampled.done():
            draws.append(torch.rand(1, device=DEVICE))
            torch.cuda.synchronize()
    torch.manual_seed(1)
    assert draws == [torch.rand(1, device=DEVICE) for _ in draws]
    engine.forget()
    assert sampled.result() == loop.run(engine.sample(requests(PROMPTS), sampling))


def test_models_whose_results_packing_would_change_are_not_packed():
    growing = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert not can_pack(AutoConfig.for_model("llama", rope_parameters=growing))
    assert not can_pack(AutoConfig.for_model("gemma3_text", use_bidirectional_attention=True))
    by_layer = AutoConfig.for_model("gemma3_text")
    by_layer.rope_parameters["full_attention"] = growing
    assert not can_pack(by_layer)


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


def test_a_failed_pass_leaves_nothing_half_computed(tiny_model, monkeypatch):
    engine, attend = engine_of(tiny_model), Plan.store_and_attend
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Plan, "store_and_attend", lambda *call: 1 / 0 if call[1].number else attend(*call))
        loop.run(engine.read(requests(PROMPTS), LABELS))
    np.testing.assert_allclose(
        loop.run(engine.read(requests(PROMPTS), LABELS)), plain(tiny.model(), PROMPTS), atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_overflow_fails_only_its_own_row(tiny_model, dtype):
    engine = engine_of(tiny_model, dtype=dtype, tie_word_embeddings=False)
    engine.runner._packed._model.model.embed_tokens.weight.data[99] = math.nan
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
    template = encoder_for(judge.settings, Tokenizer(name), "grading")
    [task] = tasks_of(["What is France's capital?"], None, None)
    cases = [Case(task, (answer_of(answer, None),)) for answer in answers]
    prompts = [template.up_to_label(prompt.tokens).tolist() for prompt in template.prompts(cases)]
    expected = np.exp(
        plain(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompts, template.label_ids)
    )
    np.testing.assert_allclose([g.probs for g in grades], expected / expected.sum(1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("shape", ["llama", "mistral-window", "gemma2"])
def test_a_long_prompt_attends_in_blocks_with_the_same_result(tiny_model, monkeypatch, shape):
    monkeypatch.setattr(sdpa, "QUERIES_A_CALL", 7)
    read = loop.run(engine_of(tiny_model, shape).read(requests(PROMPTS), LABELS))
    np.testing.assert_allclose(read, plain(tiny.model(shape), PROMPTS), atol=1e-4)
