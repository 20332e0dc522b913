"""Installed outside the checkout, the package grades and trains."""

import os
import subprocess
import sys

import pytest

from json_lines import read_rows, write_rows
from paths import ROOT
from prometheus_reward import Judge


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy(origin, tiny_model, tmp_path):
    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, *map(str, words)], cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE
        )

    if origin == "wheel":
        python("-m", "build", "--outdir", "dist", ROOT)  # Through the source archive, as a release would.
        [package] = (tmp_path / "dist").glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    python("-m", "pip", "install", "--no-deps", "--target", "site", package)
    where = python("-c", "import prometheus_reward as r, prometheus_train as t; print(r.__file__, t.__file__)")
    assert where.stdout.decode().count(str(tmp_path / "site")) == 2

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{i}", "completion": "A"} for i in range(4)])
    judge = ["--judge", tiny_model, "--feedbacks", 0]
    python("site/bin/prometheus-reward", "score", rows, "-o", "scored.jsonl", *judge)
    expected = Judge(tiny_model, feedbacks=0).grade([f"Q{i}" for i in range(4)], ["A"] * 4)
    scores = [row["score"] for row in read_rows(tmp_path / "scored.jsonl")]
    assert scores == pytest.approx([grade.score for grade in expected], abs=1e-4)
    training = (
        "--output_dir run --max_steps 1 --per_device_train_batch_size 2 --max_completion_length 4 --report_to none"
    )
    python(
        "site/bin/prometheus-train",
        "ppo",
        "--model_name_or_path",
        tiny_model,
        "--dataset_name",
        rows,
        *judge,
        *training.split(),
    )
    assert (tmp_path / "run/model.safetensors").exists()
    assert (tmp_path / "run/report.html").exists()
    assert (tmp_path / "site/prometheus_reward/audit/report.html.jinja").exists()
