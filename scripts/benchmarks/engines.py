"""Reaching the engine below a judge, which a benchmark needs for its tokenizer and for critiques of a fixed length."""

from contextlib import AbstractContextManager
from dataclasses import replace
from unittest import mock

from prometheus_reward import Judge
from prometheus_reward.backends import Settings, TokenBackend
from prometheus_reward.engines import Engine, Sampling
from prometheus_reward.judging import connect


def engine_of(judge: Judge) -> Engine:
    backend = connect(judge).backend
    assert isinstance(backend, TokenBackend)
    return backend.engine


def critiques_of_fixed_length(is_fixed: bool = True) -> AbstractContextManager[object]:
    """Judges that connect inside this block write every critique up to its token limit."""
    usual = TokenBackend.critique_sampling

    def sampling(backend: TokenBackend, settings: Settings) -> Sampling:
        return replace(usual(backend, settings), ignore_eos=is_fixed)

    return mock.patch.object(TokenBackend, "critique_sampling", sampling)
