"""A watched recipe on several ranks, for the workers that set those up."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from prometheus_reward.runtime import Ranks
from prometheus_train.recipes import online
from prometheus_train.watch import JudgeGrader, page


def check_a_watched_run(model, folder, url, flags="", exact=True):
    """The second judge likes step 3 of 4 best. `exact` is for samplers that repeat from run to run."""
    folder, grading, grades = Path(folder), JudgeGrader.grading, iter([2, 3, 3, 4, 3])
    data = folder / f"prompts-{Ranks().rank}" / "prompts.jsonl"
    data.parent.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(json.dumps({"prompt": f"Question {i}"}) + "\n" for i in range(11)))

    def with_a_peak(grader, samples):
        graded = grading(grader, samples)
        return graded if grader.weight else replace(graded, scores=[next(grades)] * len(samples))

    def train(name, more):
        words = f"""--model_name_or_path {model} --dataset_name {data} --judge_url {url} --feedbacks 0
            --output_dir {folder / name} --max_completion_length 5 --per_device_train_batch_size 2 --num_iterations 1
            --learning_rate 0.05 --lr_scheduler_type constant --rollouts_ahead 1 --report_to none --disable_tqdm true
            --save_steps 1 --save_total_limit 1 --reward_funcs toy.even_share {flags} {more}"""
        online.main("ppo", words.split())
        Ranks().wait()

    with (
        patch.object(JudgeGrader, "grading", with_a_peak),
        patch.object(page.Curve, "svg", lambda *_: ""),
    ):
        train("watched", f"--max_steps 4 --heldout_dataset_name {data} --second_rubric honesty --watch_steps 1")
        if exact:
            train("unwatched", "--max_steps 3")

    result = json.loads((folder / "watched/heldout.json").read_text())
    assert result["best"] == {"step": 3, "folder": "best-3"}
    assert [row["prompt"] for row in result["rows"]] == [f"Question {i}" for i in range(11)]
    assert "The second judge falls" in (folder / "watched/report.html").read_text()
    function = result["others"]["reward function even_share"]
    assert function["before"] != function["after"]
    best, loading = AutoModelForCausalLM.from_pretrained(folder / "watched/best-3", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    if exact:
        assert_close(best.state_dict(), load_file(folder / "unwatched/model.safetensors"), rtol=0, atol=0)
