"""Running a training command on a tiny model, and reading its results."""

import json
import re

import pytest
import yaml

import known
from json_lines import write_rows
from prometheus_train.watch import JudgeGrader, Watch, WatchedSample


def grade_of(completion):
    """The judge of these tests likes letters."""
    return min(5, 1 + len(re.findall("[a-z]", completion)) / 8)


@pytest.fixture(scope="module")
def server(tiny_model):
    with known.server(tiny_model, grade_of, context=16384) as server:
        yield server


def read_heldout(folder):
    return json.loads((folder / "heldout.json").read_text())


def compare_heldout(judge, rubric, rows, folder):
    """As a pairwise run ends, with each row's `before` and `after` for its completions."""
    watch = Watch(folder, rows, JudgeGrader(judge, rubric))
    watch.begin([WatchedSample.of(row, row["before"]) for row in rows])
    watch.compare(1, [WatchedSample.of(row, row["after"]) for row in rows], ".", pairwise=True)


@pytest.fixture
def train(run, tiny_model, server, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Question {i}", "base": "Old"} for i in range(8)])

    def train(command, *flags, recipe=None, **settings):
        small = {
            "model_name_or_path": tiny_model,
            "dataset_name": str(prompts),
            "heldout_dataset_name": str(prompts),
            "judge": None,
            "judge_url": server.url,
            "feedbacks": 0,
            "output_dir": str(tmp_path / "out"),
            "max_steps": 2,
            "per_device_train_batch_size": 4,
            "num_generations": 2,
            "max_completion_length": 5,
            "report_to": "none",
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump((recipe or {}) | small | settings))
        return run("prometheus-train", command, "--config", tmp_path / "recipe.yaml", *flags)

    return train
