"""ZeRO-2 and ZeRO-3 on two CPU ranks. The assertions are in deepspeed_worker.py."""

import importlib.util

import pytest

import known
from json_lines import write_rows
from paths import HELPERS
from two_ranks import on_two_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
WORKER = HELPERS / "deepspeed_worker.py"


def test_dpo_rounds_and_ppo_give_what_they_give_without_deepspeed(tiny_model, tmp_path):
    """In one launch, since most of the time goes to imports."""
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Question {i}"} for i in range(8)])
    with known.hashed_server(tiny_model) as server:
        assert on_two_ranks(WORKER, tiny_model, tmp_path, server.url) == [0, 0]
