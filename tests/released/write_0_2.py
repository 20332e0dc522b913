"""Writes the folder 0.2.0/ with release 0.2.0's own code. The test imports the calls and servers that both use.

    git worktree add ../old 82a390d
    PYTHONPATH=../old/reward:../old/trainers:../old/scripts:tests python -m released.write_0_2

Users can't write their files again, so a failing test is no reason to run this. Run it only to add a case.
"""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest import mock

import transformers
from aiohttp import web

import known
import prometheus_reward
from prometheus_reward import Judge
from released import write_0_1 as first

STORED = first.STORED.with_name("0.2.0")
CHECKLIST = [{"criterion": "Names a city", "points": 5, "tags": ["facts"]}, {"criterion": "Is rude", "points": -1}]
CACHED_SETTINGS = {
    "plain": {"feedbacks": 0},
    "plain-critiques": {"feedbacks": 2, "max_feedback_tokens": 24},
    "layout-file": {"feedbacks": 0, "layout": "layout.yaml"},
}
# The release took a folder with this config for Prometheus 2.
MISTRAL = {"model_type": "mistral", "vocab_size": 32000, "max_position_embeddings": 32768}


# Shared with the test


def add_models():
    """They are the same for every release, so only the first stores one."""
    shutil.copytree(first.STORED / "model", "model")
    shutil.copytree("model", "mistral", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("mistral/config.json").write_text(json.dumps(MISTRAL))


def mock_server(model="model", **options):
    """No sentence is an appeal to it, so its results don't depend on how a release looks for those."""
    server = first.mock_server(model, **options)
    by_hash = server.probs

    def probs(prompt, labels):
        if known.is_decoy(server.tokenizer.decode(prompt)):
            return [0.8] + [0] * (len(labels) - 1)
        return by_hash(prompt, labels)

    server.probs = probs
    return server


def judgments(judge):
    [grade] = judge.grade(["What is the capital of France?"], ["Paris"], "checklist.yaml")
    return [*first.judgments(judge), {"probs": [each.met for each in grade.criteria], "feedback": grade.feedback}]


def versus_command(url, output):
    return ["versus", "a.jsonl", "b.jsonl", "-o", output, "--url", url, "--feedbacks", "0", "--cache", "cache.sqlite"]


# The fixtures


def write_inputs():
    for name in ("rubric.yaml", "job.jsonl", "prompts.jsonl", "heldout.jsonl"):
        shutil.copy(first.STORED / name, name)
    shutil.copy(first.STORED.parents[2] / "configs/layouts/tagged.yaml", "layout.yaml")
    first.write_yaml("checklist.yaml", CHECKLIST)
    for side in "ab":
        first.write_rows(f"{side}.jsonl", [{"prompt": each, "completion": side} for each in first.JOB_PROMPTS])


def write_cache_and_versus():
    with mock_server(fingerprint="released") as server:
        judges = {name: Judge(url=server.url, cache="cache.sqlite", **each) for name, each in CACHED_SETTINGS.items()}
        first.write_json("expected/served.json", {name: judgments(judge) for name, judge in judges.items()})
        # With the model named, the job is the same at any port.
        assert first.run("prometheus-reward", *versus_command(server.url, "versus"), "--judge", "model") == 0
    with contextlib.closing(sqlite3.connect("cache.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # As SQLite does when the program ends.


class FailingHalfway(first.MockVLLM):
    """It samples for all prompts, but judges no batch that holds one of the second half."""

    async def _route(self, request, fault):
        body = json.loads(await request.read() or b"{}")
        if body.get("logprob_token_ids"):
            texts = " ".join(map(self.tokenizer.decode, body["prompt"]))
            if any(prompt in texts for prompt in first.UNFINISHED_PROMPTS):
                await asyncio.sleep(10)  # Meanwhile the first half finishes.
                return web.Response(status=503)
        return await super()._route(request, fault)


def write_half_finished_job():
    with mock_server("mistral") as server:
        assert first.run("prometheus-reward", *first.job_command(server.url, "expected/best.jsonl"), "--no-cache") == 0
    with mock_server("mistral", server_class=FailingHalfway) as server:
        command = first.job_command(server.url, "best.jsonl")
        assert first.run("prometheus-reward", *command, "--no-cache", "--deadline", "1") == 1


def write_stopped_run(algorithm, recipe, stops):
    """One run to its end, for the weights to expect, and one that gets Ctrl-C at the first step where `stops`."""
    first.write_yaml(f"{algorithm}.yaml", first.JUDGED_TRAINING | recipe | {"output_dir": algorithm})
    training_step = transformers.Trainer.training_step

    def step_or_stop(trainer, *args, **kwargs):
        if stops(trainer):
            raise KeyboardInterrupt
        return training_step(trainer, *args, **kwargs)

    with mock_server("mistral") as server:
        command = ["prometheus-train", *first.train_command(algorithm, server.url)]
        assert first.run(*command, "--output_dir", f"scratch/{algorithm}") == 0
        shutil.copy(f"scratch/{algorithm}/model.safetensors", f"expected/{algorithm}.safetensors")
        with mock.patch.object(transformers.Trainer, "training_step", step_or_stop):
            assert first.run(*command) == 130


def main():
    if Path(prometheus_reward.__file__).resolve().is_relative_to(STORED.parents[2]):
        sys.exit("This is today's code. Put a checkout of 82a390d on PYTHONPATH.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("expected").mkdir()
        add_models()
        write_inputs()
        write_cache_and_versus()
        write_half_finished_job()
        # A rollout lasts 2 steps, so step 5 is inside the third of four, and the fourth has been sampled ahead.
        ppo = {"steps_per_generation": 2, "num_iterations": 1, "rollouts_ahead": 1, "max_steps": 8, "save_steps": 5}
        write_stopped_run("ppo", ppo | {"watch_steps": 2}, stops=lambda trainer: trainer.state.global_step == 5)
        dpo = {"rounds": 2, "num_generations": 4, "max_steps": 2, "save_strategy": "no", "rubric": "checklist.yaml"}
        write_stopped_run("dpo", dpo, stops=lambda trainer: trainer.args.output_dir.endswith("round-2"))
        shutil.rmtree(STORED, ignore_errors=True)
        unread = shutil.ignore_patterns("scratch", "model", "mistral", "cache.sqlite?*", "README.md", "report.html")
        shutil.copytree(folder, STORED, ignore=unread)


if __name__ == "__main__":
    main()
