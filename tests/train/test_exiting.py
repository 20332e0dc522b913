"""A rank's exit status tells how its work ended, even if a gloo thread is still busy. See exiting_worker.py."""

import tomllib

import pytest

from paths import HELPERS, ROOT
from two_ranks import on_two_ranks

WITH_A_STAND_IN_FOR_DPO = f"""
import runpy, sys
sys.path.append({str(HELPERS)!r})
import exiting_worker
sys.modules["prometheus_train.recipes.dpo"] = exiting_worker
runpy.run_module("prometheus_train", run_name="__main__")
"""


@pytest.mark.parametrize(("ending", "statuses"), [("finished", [0, 0]), ("refused", [2, 2]), ("interrupted", [130, 1])])
def test_a_command_is_not_aborted_as_it_exits(ending, statuses, capfd):
    assert on_two_ranks("-c", WITH_A_STAND_IN_FOR_DPO, "dpo", ending) == statuses
    assert capfd.readouterr().out.count("An exit handler ran.") == 2


def test_a_worker_is_not_aborted_as_it_exits():
    assert on_two_ranks(HELPERS / "exiting_worker.py", "finished") == [0, 0]


def test_the_installed_command_exits_in_the_same_way():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["prometheus-train"] == "prometheus_train.cli:program"
