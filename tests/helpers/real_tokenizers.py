"""Real tokenizers, and the token ids that they make of a judge's prompt."""

import json
import shutil
from importlib.resources import files

import pytest
import transformers
from hypothesis import strategies as st

from prometheus_reward.backends import encoder_for
from prometheus_reward.backends.settings import Settings
from prometheus_reward.engines.tokenizer import Tokenizer
from prometheus_reward.prompts import Case
from prometheus_reward.rows import Conversation, answer_of
from prometheus_reward.rows.tasks import Task

MISTRAL = str(files("mistral_common") / "data" / "tokenizer.model.v1")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ordinary_text = st.lists(st.sampled_from([*"abR #\n\t.:{}1é数`*", "  ", "###", "\n\n"]), max_size=30).map("".join)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(MISTRAL, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": true}')
    template = "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endfor %}"
    return Tokenizer(str(folder), template)


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(SMOL)


@pytest.fixture(scope="module")
def qwen_like(tmp_path_factory, smol):
    """Qwen2's way of splitting text, on SmolLM2's vocabulary."""
    model, folder = json.loads(smol.pretrained.backend_tokenizer.to_str())["model"], tmp_path_factory.mktemp("qwen")
    transformers.Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"]))).save_pretrained(folder)
    return Tokenizer(str(folder))


def task_of(prompt, rubric, reference=None):
    return Task(Conversation.user(prompt), rubric, None if reference is None else Conversation.assistant(reference))


def ids(tokenizer, task, *answers, layout="published"):
    template = encoder_for(Settings(layout=layout), tokenizer, "grading" if len(answers) == 1 else "comparing")
    [prompt] = template.prompts([Case(task, tuple(answer_of(answer, None) for answer in answers))])
    return prompt.tokens.tolist()
