"""Writes the folder 0.1.0/ with release 0.1.0's own code. The test imports the calls and servers that both use.

    git worktree add ../old b10aed3
    PYTHONPATH=../old/reward:../old/trainers:../old/scripts:../old/tests python tests/released/write_0_1.py

Users can't write their files again, so a failing test is no reason to run this. Run it only to add a case.
"""

import asyncio
import contextlib
import hashlib
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest import mock

import transformers
import yaml
from aiohttp import web

import prometheus_reward
import tiny
from mock_vllm import MockVLLM
from prometheus_reward import Judge

STORED = Path(__file__).resolve().parent / "0.1.0"

JOB_PROMPTS = [f"What is {number} doubled?" for number in range(16)]
# With 16 samples each, 8 prompts are one batch of the job.
UNFINISHED_PROMPTS = JOB_PROMPTS[8:]

CACHED_SETTINGS = {
    "published": {"layout": "published", "feedbacks": 0},
    "published-critiques": {"layout": "published", "feedbacks": 2, "max_feedback_tokens": 24},
    "response-last": {"layout": "response-last", "feedbacks": 0},
    "response-last-critiques": {"layout": "response-last", "feedbacks": 2, "max_feedback_tokens": 24, "seed": 7},
}

RUBRIC = {"criteria": "Is the answer right?", "scores": ["Wrong", "Mostly wrong", "Half right", "Nearly", "Right"]}
TRAINING = {
    "model_name_or_path": "model",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "learning_rate": 0.03,
    "adam_epsilon": 0.001,  # With less, Adam turns rounding noise in a tiny gradient into a whole step.
}
JUDGED_TRAINING = TRAINING | {
    "dataset_name": "prompts.jsonl",
    "heldout_dataset_name": "heldout.jsonl",
    "rubric": "rubric.yaml",
    "feedbacks": 0,
    "per_device_train_batch_size": 2,
    "max_completion_length": 6,
}


# Shared with the test


def mock_server(model="model", *, opinion="first", server_class=MockVLLM, **options):
    """Its probabilities depend on the whole prompt and on `opinion`, and its texts on the seed and on `opinion`."""

    def probs(prompt, labels):
        digest = hashlib.sha256(f"{opinion} {list(prompt)}".encode()).digest()
        weights = [1 + byte for byte in digest[: len(labels)]]
        return [0.9 * weight / sum(weights) for weight in weights]

    def write(prompt, seed):
        return f"My {opinion} thought is {seed % 1000}"

    return server_class(model, probs=probs, write=write, **options)


def judgments(judge):
    """Grades and comparisons: by a built-in rubric without a reference, and by a rubric file with one."""
    prompts = ["What is the capital of France?", "Wie viel ist 2 + 2?"]
    right, wrong = ["Paris", "Natürlich 4"], ["Lyon", "Fünf"]
    results = []
    for rubric, references in (("helpfulness", None), ("rubric.yaml", ["It is Paris", "Vier"])):
        for grade in judge.grade(prompts, right, rubric, references):
            results.append({"probs": grade.probs, "feedback": grade.feedback})
        for comparison in judge.compare(prompts, right, wrong, rubric, references):
            results.append({"probs": [comparison.p_a], "feedback": comparison.feedback})
    return results


def job_command(url, output):
    sampling = ["--policy-url", url, "-n", "16", "--max-tokens", "32"]
    return ["best-of-n", "job.jsonl", "-o", output, "--url", url, "--feedbacks", "0", *sampling]


def train_command(algorithm, url):
    return [algorithm, "--config", f"{algorithm}.yaml", "--judge_url", url]


# The fixtures


def write_inputs():
    tiny.save("model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, tie_word_embeddings=True)
    write_yaml("rubric.yaml", RUBRIC)
    write_rows("job.jsonl", [{"prompt": prompt} for prompt in JOB_PROMPTS])
    write_rows("prompts.jsonl", [{"prompt": f"Count to {number}:"} for number in range(8)])
    write_rows("heldout.jsonl", [{"prompt": f"Spell {number}:"} for number in range(4)])


def write_cache():
    served, in_process = {}, {}
    with mock_server(fingerprint="released") as server:
        for name, settings in CACHED_SETTINGS.items():
            served[name] = judgments(Judge(url=server.url, cache="cache.sqlite", **settings))
            in_process[name] = judgments(Judge("model", device="cpu", cache="cache.sqlite", **settings))
    write_json("expected/served.json", served)
    write_json("expected/in-process.json", in_process)
    with contextlib.closing(sqlite3.connect("cache.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # As SQLite does when the program ends.


def write_judge_files():
    graded = {"orig_instruction": "Say hello", "orig_criteria": "Is it kind?", "orig_response": "Hello"}
    write_rows("scratch/graded.jsonl", [graded | {"orig_score": 4, "orig_feedback": "Kind"}])
    write_rows("scratch/rollouts.jsonl", [{"prompt": each, "completions": ["Two", "Four"]} for each in JOB_PROMPTS])
    with mock_server() as server:
        recipes = {
            "sft": {
                "feedback_dataset": "scratch/graded.jsonl",
                "layout": "response-last",
                "max_length": 1500,
                "max_feedback_tokens": 6,
            },
            "distill": {
                "dataset_name": "scratch/rollouts.jsonl",
                "judge_url": server.url,
                "feedbacks": 0,
                "judge_max_length": 1500,
            },
        }
        for command, recipe in recipes.items():
            write_yaml("scratch/recipe.yaml", TRAINING | recipe | {"max_steps": 1, "output_dir": f"scratch/{command}"})
            assert run("prometheus-train", command, "--config", "scratch/recipe.yaml") == 0
            Path(command).mkdir()
            shutil.copy(f"scratch/{command}/judge.json", command)
    for command in recipes:
        with mock_server(f"scratch/{command}") as server:
            write_json(f"expected/{command}.json", judgments(Judge(url=server.url)))


class FailingHalfway(MockVLLM):
    async def _route(self, request, fault):
        prompts = json.loads(await request.read() or b"{}").get("prompt")
        if request.path == "/v1/completions":
            text = self.tokenizer.pretrained.decode(prompts[0])
            if any(prompt in text for prompt in UNFINISHED_PROMPTS):
                await asyncio.sleep(3)  # Meanwhile the first half finishes.
                return web.Response(status=503)
        return await super()._route(request, fault)


def write_half_finished_job():
    with mock_server() as server:
        assert run("prometheus-reward", *job_command(server.url, "expected/best.jsonl"), "--no-cache") == 0
    with mock_server(server_class=FailingHalfway) as server:
        assert run("prometheus-reward", *job_command(server.url, "best.jsonl"), "--no-cache", "--deadline", "1") == 1


def write_ppo_run():
    # A rollout lasts 4 steps, so step 5 is inside the second and last.
    recipe = {"steps_per_generation": 2, "num_iterations": 2, "max_steps": 8, "save_steps": 5}
    write_stopped_run("ppo", recipe, stops=lambda trainer: trainer.state.global_step == 5)


def write_dpo_run():
    recipe = {"rounds": 2, "num_generations": 4, "max_steps": 2, "save_strategy": "no"}
    write_stopped_run("dpo", recipe, stops=lambda trainer: trainer.args.output_dir.endswith("round-2"))


def write_stopped_run(algorithm, recipe, stops):
    """One run to its end, for the weights to expect, and one that gets Ctrl-C at the first step where `stops`."""
    write_yaml(f"{algorithm}.yaml", JUDGED_TRAINING | recipe | {"output_dir": algorithm})
    training_step = transformers.Trainer.training_step

    def step_or_stop(trainer, *args, **kwargs):
        if stops(trainer):
            raise KeyboardInterrupt
        return training_step(trainer, *args, **kwargs)

    with mock_server() as server:
        command = ["prometheus-train", *train_command(algorithm, server.url)]
        assert run(*command, "--output_dir", f"scratch/{algorithm}") == 0
        shutil.copy(f"scratch/{algorithm}/model.safetensors", f"expected/{algorithm}.safetensors")
        rows = json.loads(Path(f"scratch/{algorithm}/heldout.json").read_bytes())["rows"]
        write_json(f"expected/{algorithm}-before.json", [row["before"] for row in rows])
        with mock.patch.object(transformers.Trainer, "training_step", step_or_stop):
            assert run(*command) == 130


def run(program, *words):
    """A command's exit status."""
    from prometheus_reward import cli as reward_cli
    from prometheus_train import cli as train_cli

    programs = {"prometheus-reward": reward_cli.main, "prometheus-train": train_cli.main}
    try:
        with mock.patch.object(sys, "argv", [program, *words]):
            programs[program]()
    except SystemExit as exit_:
        return exit_.code
    return 0


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=1) + "\n")


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_yaml(path, content):
    Path(path).write_text(yaml.safe_dump(content))


def main():
    if Path(prometheus_reward.__file__).resolve().is_relative_to(STORED.parents[2]):
        sys.exit("This is today's code. Put a checkout of b10aed3 on PYTHONPATH.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("expected").mkdir()
        Path("scratch").mkdir()
        write_inputs()
        write_cache()
        write_judge_files()
        write_half_finished_job()
        write_ppo_run()
        write_dpo_run()
        shutil.rmtree(STORED, ignore_errors=True)
        # README.md is TRL's model card, which nothing reads.
        shutil.copytree(folder, STORED, ignore=shutil.ignore_patterns("scratch", "cache.sqlite?*", "README.md"))


if __name__ == "__main__":
    main()
