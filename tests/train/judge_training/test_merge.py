"""Each merge method against its formula, on tiny weights."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tiny
from json_lines import write_rows
from prometheus_reward import Judge

NAME, ALPHA = "model.layers.0.mlp.up_proj.weight", 0.3


def weight(folder):
    return AutoModelForCausalLM.from_pretrained(folder).get_parameter(NAME).detach()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [
        tiny.save(tmp_path_factory.mktemp(role), seed=seed) for seed, role in enumerate(("base", "direct", "pairwise"))
    ]


@pytest.fixture
def merge(run, models, tmp_path):
    def merge(*flags, experts=models[1:]):
        return run("prometheus-train", "merge", *experts, "-o", tmp_path / "merged", *flags)

    return merge


def elect(*changes):
    """Keep, in each place, only the changes whose sign is that of their sum."""
    return [change * (change.sign() == sum(changes).sign()) for change in changes]


def trim(change, density):
    return change * (change.abs() >= change.abs().flatten().topk(int(density * change.numel())).values[-1])


def slerp(a, b, t):
    angle = torch.acos((a * b).sum() / a.norm() / b.norm())
    return (torch.sin((1 - t) * angle) * a + torch.sin(t * angle) * b) / torch.sin(angle)


def ties(d, p):
    d, p = elect(ALPHA * trim(d, 0.5), (1 - ALPHA) * trim(p, 0.5))
    return ((d + p) / (ALPHA * (d != 0) + (1 - ALPHA) * (p != 0))).nan_to_num()


FORMULAS = {
    "linear": lambda b, d, p: ALPHA * d + (1 - ALPHA) * p,
    "slerp": lambda b, d, p: slerp(d, p, 1 - ALPHA),
    "task-arithmetic --scale 2": lambda b, d, p: b + 2 * (ALPHA * (d - b) + (1 - ALPHA) * (p - b)),
    "ties --density 0.5": lambda b, d, p: b + ties(d - b, p - b),
    "dare-ties --density 1": lambda b, d, p: b + sum(elect(ALPHA * (d - b), (1 - ALPHA) * (p - b))),
    "dare-linear --density 1 --scale 2": lambda b, d, p: b + 2 * (ALPHA * (d - b) + (1 - ALPHA) * (p - b)),
}


@pytest.mark.parametrize("method", FORMULAS)
def test_a_method_matches_its_formula(merge, models, tmp_path, method):
    assert merge("--base", models[0], "--alpha", ALPHA, "--method", *method.split()).status == 0
    assert_close(weight(tmp_path / "merged"), FORMULAS[method](*map(weight, models)), atol=1e-5, rtol=0)


def test_a_merge_with_all_weight_on_one_expert_grades_as_that_expert(merge, models, tmp_path):
    assert merge("--alpha", 1).status == 0
    merged, direct, pairwise = (
        Judge(model, feedbacks=0).grade(["Q"], ["A"])[0].probs for model in (tmp_path / "merged", *models[1:])
    )
    assert merged == pytest.approx(direct)
    assert merged != pytest.approx(pairwise)


@pytest.mark.parametrize("method", [[], ["--method", "dare-ties"]])
def test_dare_drops_a_tenth_and_rescales_the_rest(merge, models, tmp_path, method):
    merge("--base", models[0], "--alpha", 1, *method)
    base, direct, _ = map(weight, models)
    change = weight(tmp_path / "merged") - base
    kept = change.abs() > 1e-7
    assert kept.float().mean() == pytest.approx(0.9, abs=0.02)
    assert_close(change[kept], ((direct - base) / 0.9)[kept], rtol=0.02, atol=1e-6)


def test_the_default_merge_moves_as_far_as_the_mean_of_the_experts(merge, models, tmp_path):
    assert merge("--base", models[0]).status == 0
    base, direct, pairwise = map(weight, models)
    change, mean_change = weight(tmp_path / "merged") - base, (direct + pairwise) / 2 - base
    length_along_the_mean = (change * mean_change).sum() / mean_change.square().sum()
    assert length_along_the_mean == pytest.approx(1, abs=0.02)

    # Each weight has half of each expert's change, rescaled, unless that was dropped.
    halves = [(expert - base) / 2 / 0.9 for expert in (direct, pairwise)]
    possible = torch.stack([sum(halves), *halves, torch.zeros_like(base)])
    assert (possible - change).abs().amin(0).max() < 0.005


def test_lora_experts(merge, models, tmp_path):
    expected = 0
    for role in ("direct", "pairwise"):
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        expert = get_peft_model(AutoModelForCausalLM.from_pretrained(models[0]), config)
        expert.save_pretrained(tmp_path / role)
        expected = expected + expert.merge_and_unload().get_parameter(NAME).detach() / 2
    merge(experts=[tmp_path / "direct", tmp_path / "pairwise"])
    assert_close(weight(tmp_path / "merged"), expected)


def test_a_sweep_keeps_the_alpha_that_agrees_best(merge, tmp_path):
    experts = [tiny.save(tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    for seed in "12":
        (tmp_path / seed / "judge.json").write_text('{"feedbacks": 0}')
    texts = [f"Answer {i * 7919}" * (1 + i % 5) for i in range(12)]
    labels = [grade.score for grade in Judge(experts[0]).grade(texts, texts)]
    rows = [{"prompt": text, "completion": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    merge("--alpha", 0, 1, 0.5, "--sweep", write_rows(tmp_path / "rows.jsonl", rows), experts=experts)
    record = json.loads((tmp_path / "merged/merge.json").read_text())
    assert (record["alpha"], record["sweep"]["1.0"]["mean"]) == (1, pytest.approx(1))
    assert_close(weight(tmp_path / "merged"), weight(experts[0]))


def test_mismatches_are_refused_before_any_work(merge, models, tmp_path):
    wider = tiny.save(tmp_path / "wider", intermediate_size=96)
    assert "differ in intermediate_size" in merge(experts=[models[1], wider]).err
    assert "needs --base" in merge("--method", "ties").err
    assert [path.name for path in tmp_path.iterdir()] == ["wider"]
