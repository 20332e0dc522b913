"""Tiny policies with the chat templates that TRL ships, which write what a test tells them to."""

import contextlib
import copy
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
import trl
from transformers.utils.chat_template_utils import render_jinja_template

import tiny
from prometheus_reward.engines import Sample
from prometheus_reward.engines.local.local_engine import LocalEngine

TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))}
THINKING_ON = {"enable_thinking": True, "thinking": True}
END = "<|im_end|>"
_TAG = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|</?think>|\[/?THINK]")


def has_reasoning(name):
    code = re.sub(r"\{#.*?#}", "", TEMPLATES[name], flags=re.DOTALL)
    return bool(re.search(r"think\W|thinking|reasoning_content|thought", code, re.IGNORECASE))


@functools.cache
def _base_tokenizer():
    return tiny.tokenizer()


def tokenizer(name, special=True):
    """With `special`, the template's tags are control tokens. Otherwise they are plain text."""
    result = copy.deepcopy(_base_tokenizer())
    result.chat_template, result.bos_token = TEMPLATES[name], "<|im_start|>"
    if special:
        result.add_tokens(sorted(set(_TAG.findall(TEMPLATES[name]))), special_tokens=True)
    return result


def save(folder, name, special=True):
    own = tokenizer(name, special)
    own.save_pretrained(folder)
    tiny.model(vocab_size=len(own), hidden_size=8, intermediate_size=8, num_hidden_layers=1).save_pretrained(folder)
    return str(folder)


def render(name, messages, **options):
    specials = {"bos_token": "<|im_start|>", "eos_token": END}
    return render_jinja_template([messages], chat_template=TEMPLATES[name], **specials, **options)[0][0]


@dataclass(frozen=True)
class Spelling:
    """What a policy writes around its reasoning and its answer."""

    before_reasoning: str
    before_answer: str
    ending: str
    """What the template puts after the answer."""
    is_rendered: bool
    """False if the template can't render a finished turn with its reasoning."""


@functools.cache
def spelling(name):
    """As the template itself renders a reply, wherever it does."""
    question = [{"role": "user", "content": "Hello"}]
    prompt = render(name, question, add_generation_prompt=True, **THINKING_ON)
    opener, closer = (
        ("<|channel>thought\n", "\n<channel|>") if "<channel|>" in TEMPLATES[name] else ("<think>", "</think>")
    )
    is_opened = prompt.rstrip().endswith(opener)
    before_reasoning = "" if is_opened else opener
    inline = (prompt[prompt.rindex(opener) :] if is_opened else opener) + f"@R@{closer}@A@"
    replies = [{"content": "@A@", key: "@R@"} for key in ("reasoning_content", "thinking", "reasoning")]
    for reply in [*replies, {"content": inline}]:
        with contextlib.suppress(jinja2.TemplateError):
            text = render(name, [*question, {"role": "assistant", **reply}], **THINKING_ON)
            if text.startswith(prompt) and "@R@" in text:
                return Spelling(*re.split("@R@|@A@", text.removeprefix(prompt)), is_rendered=True)
    plain = render(name, [*question, {"role": "assistant", "content": "@A@"}], **THINKING_ON)
    return Spelling(before_reasoning, closer, plain.partition("@A@")[2], is_rendered=False)


@dataclass(frozen=True)
class Written:
    text: str
    finished: bool = True


def script(monkeypatch, own_tokenizer, write):
    """Every sampler and online trainer writes `write(prompt's text, sample's number)`. Returns the prompts seen."""
    prompts = []

    def sampled(prompt_ids, number):
        prompts.append(own_tokenizer.decode(prompt_ids))
        written = write(prompts[-1], number)
        return Sample(own_tokenizer.encode(written.text, add_special_tokens=False), written.finished)

    async def sample(engine, requests, sampling):
        return [[sampled(request.tokens.tolist(), i) for i in range(sampling.n)] for request in requests]

    def generate(trainer, prompt_ids, images, num_generations):
        samples = [sampled(ids, i % num_generations) for i, ids in enumerate(prompt_ids)]
        ids = [[*each.tokens, own_tokenizer.eos_token_id] if each.finished else each.tokens for each in samples]
        return ids if isinstance(trainer, trl.RLOOTrainer) else (ids, None, None)

    monkeypatch.setattr(LocalEngine, "sample", sample)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", generate)
    monkeypatch.setattr(trl.RLOOTrainer, "_generate_single_turn", generate)
    return prompts


def record_dpo_tokens(monkeypatch):
    """Returns a list that gets the token ids of each pair that a `DPOTrainer` trains on."""
    rows, train = [], trl.DPOTrainer.train

    def recorded(trainer, *args):
        rows.extend(trainer.train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]))
        return train(trainer, *args)

    monkeypatch.setattr(trl.DPOTrainer, "train", recorded)
    return rows


def train_flags(policy, data, folder, **settings):
    small = {"model_name_or_path": policy, "dataset_name": data, "output_dir": folder, "max_steps": 1}
    small |= {"report_to": "none", "save_strategy": "no", "gradient_checkpointing": False}
    return [word for key, value in (small | settings).items() for word in (f"--{key}", value)]
