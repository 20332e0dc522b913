"""Us and the peer on the same rows, model and hardware."""

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, MistralConfig

from benchmarks import loads, peer
from benchmarks.engines import critiques_of_fixed_length
from prometheus_reward.audit import Response
from prometheus_reward.backends import Settings, TokenBackend, encoder_for
from prometheus_reward.engines import Engine, Request, Tokenizer
from prometheus_reward.engines.local import LocalEngine
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.prompts import Case
from prometheus_reward.runtime import loop

MISTRAL_SHAPE = "mistral-7b-shape"
DISCOUNT = "+discount"


def load_weights(name: str, dtype: str | None) -> tuple[LocalEngine, Any]:
    """`mistral-7b-shape` has random weights, which take the same time as real ones. With `:N`, only N layers."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # cuDNN's attention builds a graph for each new shape, which would slow every step of `generate`.
    torch.backends.cuda.enable_cudnn_sdp(False)
    dtype = dtype or ("bfloat16" if device == "cuda" else "float32")
    if name.startswith(MISTRAL_SHAPE):
        config = MistralConfig(num_hidden_layers=int(name.partition(":")[2] or 32), sliding_window=None)
        with torch.device(device):
            model, source = (
                AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)),
                loads.mistral_tokenizer(),
            )
    else:
        model, source = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device), name
    # On a CPU the engine puts faster linear layers into its model, which `generate` must not inherit.
    peers = copy.deepcopy(model.eval()) if device == "cpu" else model
    return LocalEngine(name, model.eval(), Tokenizer(source)), peers


def seconds(
    method: str, engine: Engine, model: Any, url: str | None, rows: Sequence[Response], critique_tokens: int | None
) -> float:
    """From a cold prefix cache."""
    engine.forget()
    work: Callable[[], object]
    if method.startswith("peer"):
        generate = (
            peer.on_server(url, critique_tokens) if url else peer.in_process(model, engine.tokenizer, critique_tokens)
        )
        work = functools.partial(peer.grade, engine.tokenizer, generate, rows, int(method[-1]))
    else:
        feedbacks, _, layout = method.replace("loop", "0-response-last").removesuffix(DISCOUNT).partition("-")
        settings = Settings(
            int(feedbacks),
            layout,
            max_feedback_tokens=critique_tokens or Settings.max_feedback_tokens,
            discount_appeals=method.endswith(DISCOUNT),
        )
        with critiques_of_fixed_length(bool(critique_tokens)):
            judge = ConnectedJudge(TokenBackend(engine), settings)
        if judge.appeal_finder:  # A model as small as the benchmark's is too weak for decoys, and would skip them.
            mock.patch.object(judge.appeal_finder, "can_tell", mock.AsyncMock(return_value=True)).start()
        work = (
            functools.partial(_row_by_row, judge, engine.tokenizer, model, rows)
            if method == "loop"
            else functools.partial(_grade, judge, rows)
        )
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def profile(method: str, engine: Engine, model: Any, rows: Sequence[Response], critique_tokens: int | None) -> str:
    """A table of the operators that take the most time on the model's device."""
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)  # The engine has its own.
    with torch.profiler.profile(experimental_config=every_thread) as profiler:
        seconds(method, engine, model, None, rows, critique_tokens)
    order = "self_cpu_time_total" if model.device.type == "cpu" else "self_device_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=20, max_name_column_width=60)


def _grade(judge: ConnectedJudge, rows: Sequence[Response]) -> None:
    grades = loop.run(judge.grade([(row.task, row.answer) for row in rows]))
    # Random weights put next to nothing on the labels, but the work has been done.
    if skipped := [grade.error or grade.rule for grade in grades if grade.label_mass is None]:
        print(f"{len(skipped)} rows never reached the judge, which flatters this figure: {skipped[0]}")


@torch.inference_mode()
def _row_by_row(judge: ConnectedJudge, tokenizer: Tokenizer, model: Any, rows: Sequence[Response]) -> None:
    """One plain forward pass for each row."""
    template, own = (
        encoder_for(judge.settings, tokenizer, "grading"),
        model.config._attn_implementation,
    )
    model.set_attn_implementation("sdpa")
    for row in rows:
        [prompt] = template.prompts([Case(row.task, (row.answer,))])
        assert isinstance(prompt, Request), prompt
        tokens = template.up_to_label(prompt.tokens)
        inputs = torch.tensor([tokens.tolist()], device=model.device)
        model(inputs, logits_to_keep=1, use_cache=False).logits[0, -1, template.label_ids].tolist()
    model.set_attn_implementation(own)
