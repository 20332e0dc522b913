"""Comparing results with those that a release stored."""

import json
from pathlib import Path

import pytest


def read_json(path):
    return json.loads(Path(path).read_bytes())


def assert_same_judgments(results, expected):
    for result, released in zip(results, expected, strict=True):
        assert result["probs"] == pytest.approx(released["probs"])
        assert result["feedback"] == released["feedback"]
