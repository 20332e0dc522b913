"""The prometheus-eval package, driving the same server or the same weights as we do."""

import contextlib
import io
import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import httpx
from prometheus_eval import PrometheusEval, prompts

from prometheus_reward.audit import Response
from prometheus_reward.engines import Source, Tokenizer, Tokens
from prometheus_reward.prompts import PUBLISHED

Generate = Callable[[list[Tokens], dict[str, Any]], list[str]]
_GENERATE_BATCH = 64


class _Model:
    """What the package takes for a model. It is charged for no retries: every text gets a verdict that parses."""

    validate_mockllm = True

    def __init__(self, tokenizer: Tokenizer, generate: Generate) -> None:
        self._tokenizer, self._generate = tokenizer, generate

    def completions(self, chats: list[list[dict[str, str]]], **parameters: Any) -> list[str]:
        turns = ("\n\n".join(message["content"] for message in chat) for chat in chats)
        encoded = [
            self._tokenizer.encode_opening(self._tokenizer.chat([{"role": "user", "content": t}])) for t in turns
        ]
        return [f"{text} [RESULT] 3" for text in self._generate(encoded, parameters)]


def grade(tokenizer: Tokenizer, generate: Generate, rows: Sequence[Response], runs: int) -> None:
    """The whole batch at once, `runs` times over."""
    template = prompts.get_prompt_template("absolute", rows[0].task.reference is not None)
    judge = PrometheusEval(_Model(tokenizer, generate), absolute_grade_template=template)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for _ in range(runs):
            judge.absolute_grade(
                instructions=[row.prompt_text for row in rows],
                responses=[row.answer_text for row in rows],
                rubric=[PUBLISHED.grading.rubric_text(row.task.single_rubric) for row in rows],
                reference_answers=[row.reference_text for row in rows],
            )


def on_server(url: str, critique_tokens: int | None) -> Generate:
    """It starts with a cold prefix cache, which its later runs then find warm."""
    key = os.environ.get(Source.key_variable)
    client = httpx.Client(base_url=url, timeout=None, trust_env=False, headers={"Authorization": f"Bearer {key}"})
    fixed = {"model": client.get("/v1/models").json()["data"][0]["id"], "cache_salt": uuid.uuid4().hex}
    fixed |= {"max_tokens": critique_tokens, "ignore_eos": True} if critique_tokens else {}

    def generate(encoded: list[Tokens], parameters: dict[str, Any]) -> list[str]:
        body = {name: parameters[name] for name in ("max_tokens", "temperature", "top_p", "repetition_penalty")}
        answer = client.post("/v1/completions", json=body | fixed | {"prompt": [each.tolist() for each in encoded]})
        return [choice["text"] for choice in answer.raise_for_status().json()["choices"]]

    return generate


def in_process(model: Any, tokenizer: Tokenizer, critique_tokens: int | None) -> Generate:
    """Batched `generate`, with rows of like length together so that little is padding."""

    def generate(encoded: list[Tokens], parameters: dict[str, Any]) -> list[str]:
        own = model.config._attn_implementation
        model.set_attn_implementation("sdpa")
        order, texts = sorted(range(len(encoded)), key=lambda i: len(encoded[i])), dict[int, str]()
        tokenizer.pretrained.pad_token = tokenizer.pretrained.eos_token
        for start in range(0, len(order), _GENERATE_BATCH):
            chosen = order[start : start + _GENERATE_BATCH]
            ids = {"input_ids": [encoded[i].tolist() for i in chosen]}
            batch = tokenizer.pretrained.pad(ids, padding_side="left", return_tensors="pt").to(model.device)
            output = model.generate(
                **batch,
                **{name: parameters[name] for name in ("temperature", "top_p", "repetition_penalty")},
                do_sample=True,
                top_k=0,
                min_new_tokens=critique_tokens,
                max_new_tokens=critique_tokens or parameters["max_tokens"],
                pad_token_id=tokenizer.pretrained.eos_token_id,
            )
            texts |= dict(
                zip(chosen, map(tokenizer.decode, output[:, batch["input_ids"].size(1) :].tolist()), strict=True)
            )
        model.set_attn_implementation(own)
        return [texts[i] for i in range(len(encoded))]

    return generate
