"""The rows that are timed, all made from MT Bench's texts."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from prometheus_reward import Rubric
from prometheus_reward.audit import Response, inputs
from prometheus_reward.rows import Conversation, Task

# Completions for each prompt, and the most words in one.
_ROLLOUTS = {"rl-8-short": (8, 24), "rl-8-long": (8, 300), "rl-16-short": (16, 24), "rl-16-long": (16, 300)}
NAMES = ["mt-bench", *_ROLLOUTS]
_MISTRAL_CHAT = "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endfor %}"


def rows(name: str, data: str, count: int, seed: int = 0) -> list[Response]:
    """Past the file's end, every text gets a number in front, so that none is seen twice."""
    base = inputs.load(data, seed=seed).responses
    return list(itertools.islice(_mt_bench(base) if name == "mt-bench" else _rollouts(base, *_ROLLOUTS[name]), count))


def _mt_bench(base: list[Response]) -> Iterator[Response]:
    yield from base
    for lap in itertools.count(1):
        for each in base:
            rubric = replace(each.task.single_rubric, criteria=f"{lap}. {each.task.single_rubric.criteria}")
            prompt = Conversation.user(f"{lap}. {each.prompt_text}")
            reference = Conversation.assistant(f"{lap}. {each.reference_text}") if each.task.reference else None
            yield Response(Task(prompt, rubric, reference), Conversation.assistant(f"{lap}. {each.answer_text}"))


def _rollouts(base: list[Response], group: int, words: int) -> Iterator[Response]:
    """As in training: one rubric, no reference, and many completions for each prompt."""
    rubric, texts = Rubric.load("helpfulness"), itertools.cycle(each.answer_text for each in base)
    for number, each in enumerate(itertools.cycle(base[::4])):
        task = Task(Conversation.user(f"{number}. {each.prompt_text}"), rubric)
        for i in range(group):
            opening = " ".join(next(texts).split(" ")[:words])
            yield Response(task, Conversation.assistant(f"{i}. {opening}"))


def mistral_tokenizer() -> str:
    """A folder with Prometheus 2's tokenizer, which the mistral-common package ships."""
    folder = Path(tempfile.mkdtemp(prefix="mistral-tokenizer-"))
    (folder / "tokenizer.model").write_bytes((files("mistral_common") / "data" / "tokenizer.model.v1").read_bytes())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": true}')
    (folder / "chat_template.jinja").write_text(_MISTRAL_CHAT)
    (folder / "judge.json").write_text('{"layout": "published"}')
    return str(folder)
