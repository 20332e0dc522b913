"""A whole training run against a served judge: ours, or TRL's `GRPOTrainer` with prometheus-eval as its reward."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import peft
import psutil
import torch
import trl

import prometheus_train
from benchmarks import peer
from benchmarks.engines import critiques_of_fixed_length, engine_of
from prometheus_reward import Judge, JudgeReward, Rubric
from prometheus_reward.audit import Response
from prometheus_reward.rows import Conversation, Task
from real_vllm import RealVLLM

_CONFIGS = Path(__file__).parents[2] / "configs"
_RUBRIC = Rubric.load(_CONFIGS / "rubrics/warmth.yaml")
_UPDATES_PER_ROLLOUT = 2


@dataclass(frozen=True)
class Size:
    rollouts: int
    group: int
    """A rollout is one prompt's completions."""
    completion_tokens: int
    critiques: int
    critique_tokens: int


@dataclass(frozen=True)
class Times:
    total: float
    waiting: float
    """The part in which the trainer waited for its judge."""


@contextlib.contextmanager
def server_on_its_own_core(model: str) -> Iterator[str]:
    """Leaves this process on another one."""
    this_process = psutil.Process()
    for_judge, for_trainer, *_ = this_process.cpu_affinity()
    this_process.cpu_affinity([for_judge])  # The server inherits it.
    with RealVLLM(model) as server:
        for thread in this_process.threads():
            psutil.Process(thread.id).cpu_affinity([for_trainer])
        torch.set_num_threads(1)
        yield server.url


def timed(method: str, policy: str, url: str, size: Size) -> Times:
    """`method` is `peer`, or `grpo` or `ppo` with an optional `+ahead`. Each starts with a cold prefix cache."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if method == "peer":
            return _with_peer(policy, url, size, folder)
        return _with_ours(method, policy, url, size, folder)


def _with_peer(policy: str, url: str, size: Size, folder: str) -> Times:
    tokenizer = engine_of(Judge(url=url)).tokenizer
    generate, waits = peer.on_server(url, size.critique_tokens), []

    def reward(prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        started = time.perf_counter()
        rows = [
            Response(Task(_as_one_text(prompt), _RUBRIC), Conversation.assistant(completion[0]["content"]))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        peer.grade(tokenizer, generate, rows, size.critiques)
        waits.append(time.perf_counter() - started)
        return [ids[0] % 5 / 4 for ids in completion_ids]  # The judge is no trained one, and writes no grade to parse.

    _, seconds = _train(trl.GRPOTrainer, trl.GRPOConfig(folder, **_settings(size)), policy, reward)
    return Times(seconds, sum(waits))


def _as_one_text(prompt: list[dict[str, str]]) -> Conversation:
    return Conversation.user("\n\n".join(message["content"] for message in prompt))


def _with_ours(method: str, policy: str, url: str, size: Size, folder: str) -> Times:
    algorithm, _, ahead = method.upper().partition("+")
    args = getattr(prometheus_train, f"{algorithm}Config")(folder, **_settings(size), rollouts_ahead=int(bool(ahead)))
    options: dict[str, Any] = {"feedbacks": size.critiques, "max_feedback_tokens": size.critique_tokens}
    judge = Judge(url=url, layout="published", discount_appeals=False, **options)

    with critiques_of_fixed_length():
        engine_of(judge).forget()
        trainer, seconds = _train(
            getattr(prometheus_train, f"{algorithm}Trainer"), args, policy, JudgeReward(judge, rubric=_RUBRIC)
        )
    return Times(seconds, sum(line.get("judge/wait_seconds", 0) for line in trainer.state.log_history))


def _settings(size: Size) -> dict[str, Any]:
    """The demo's, with a KL penalty and with completions of one length, so that all methods do the same work."""
    return {
        "max_steps": size.rollouts * _UPDATES_PER_ROLLOUT,
        "steps_per_generation": _UPDATES_PER_ROLLOUT,
        "per_device_train_batch_size": size.group // _UPDATES_PER_ROLLOUT,
        "num_generations": size.group,
        "num_iterations": 1,
        "beta": 0.01,
        "max_completion_length": size.completion_tokens,
        "generation_kwargs": {"min_new_tokens": size.completion_tokens},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }


def _train(trainer_class: type, args: Any, policy: str, reward: Callable[..., Any]) -> tuple[Any, float]:
    prompts = datasets.load_dataset("json", data_files=str(_CONFIGS / "data/news-train.jsonl"), split="train")
    lora = peft.LoraConfig(target_modules="all-linear")
    trainer = trainer_class(policy, reward_funcs=reward, args=args, train_dataset=prompts, peft_config=lora)
    started = time.perf_counter()
    trainer.train()
    return trainer, time.perf_counter() - started
