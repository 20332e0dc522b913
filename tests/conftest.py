import os
import sys
from dataclasses import dataclass

import hypothesis
import pytest

import known
import tiny
from prometheus_reward import Judge

hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
os.environ.pop("PROMETHEUS_REWARD_API_KEY", None)

# `-m quick` runs these files, which cover the path of a reward in under two minutes.
QUICK = [
    "appeals",
    "architecture",
    "checklist_shapes",
    "conclusions",
    "interface",
    "internals",
    "judge",
    "ppo_arithmetic",
    "reward",
    "rubric",
    "shapes",
    "tables",
    "tournaments",
]


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in QUICK:
        item.add_marker("quick")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_REWARD_CACHE", str(tmp_path / "cache" / "cache.sqlite"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def known_server(tiny_model):
    with known.server(tiny_model, fingerprint="known") as server:
        yield server


@pytest.fixture(scope="session")
def judge(known_server):
    return Judge(url=known_server.url, feedbacks=0)


@dataclass
class Ran:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capfd, monkeypatch):
    """Runs a command in this process."""

    def run(program, *words):
        from prometheus_reward import cli
        from prometheus_train import cli as train_cli

        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", [program, *map(str, words)])
        try:
            (cli if program == "prometheus-reward" else train_cli).main()
            status = 0
        except SystemExit as exit_:
            status = exit_.code
        return Ran(status, *capfd.readouterr())

    return run
