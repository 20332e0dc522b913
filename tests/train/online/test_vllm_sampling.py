"""The policy samples with TRL's vLLM generation, on two CPU ranks. The assertions are in sampling_worker.py."""

import real_vllm
from paths import HELPERS
from two_ranks import on_two_ranks


def test_vllm_follows_a_policy_under_fsdp(tiny_model, known_server, tmp_path, monkeypatch):
    """With real vLLM if PROMETHEUS_REWARD_VLLM is set, and otherwise with a stand-in."""
    if real_vllm.COMMAND:
        for name, value in real_vllm.variables_to_import_vllm().items():
            monkeypatch.setenv(name, value)
    engine = "vllm" if real_vllm.COMMAND else "stand-in"
    worker = HELPERS / "sampling_worker.py"
    assert on_two_ranks(worker, engine, tiny_model, tmp_path, known_server.url) == [0, 0]
