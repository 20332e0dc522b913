"""What we cost beside the judge: the client, long jobs, a PPO step and start-up."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import loads
from prometheus_reward import Judge
from prometheus_reward.judging import connect

_SCRIPTS = Path(__file__).parent.parent
_STEP = """
import statistics, sys, time, datasets, torch, trl, prometheus_train
kind, model, folder = sys.argv[1:]
module, on_gpu = {"PPO": prometheus_train, "GRPO": trl}[kind], torch.cuda.is_available()
args = getattr(module, kind + "Config")(
    folder, per_device_train_batch_size=4, steps_per_generation=2, num_generations=4, num_iterations=2, beta=0.01,
    max_completion_length=24, max_steps=12, logging_steps=1, save_strategy="no", report_to="none", use_cpu=not on_gpu,
    bf16=on_gpu, gradient_checkpointing=False, generation_kwargs={"min_new_tokens": 24},
)
data = datasets.Dataset.from_dict({"prompt": [f"Tell me about the number {i}." for i in range(64)]})
reward = lambda completion_ids, **_: [ids[0] % 7 / 7 for ids in completion_ids]
trainer = getattr(module, kind + "Trainer")(model, reward_funcs=reward, args=args, train_dataset=data)
times = []
class Clock(trl.trainer.grpo_trainer.TrainerCallback):
    def on_step_end(self, *_, **__):
        times.append(time.perf_counter())
trainer.add_callback(Clock())
trainer.train()
print((times[-1] - times[3]) / (len(times) - 4), torch.cuda.max_memory_allocated() / 2**20 if on_gpu else 0)
"""


def client(data: str, count: int, discount: bool) -> Iterator[str]:
    """Prometheus 2's tokenizer, against a server that answers at once."""
    with _instant_server(even=discount) as url:
        judge = Judge(url=url, feedbacks=0, layout="response-last", discount_appeals=discount)
        connect(judge)
        for name in ("mt-bench", "rl-8-long"):
            rows = loads.rows(name, data, count)
            columns = (
                [row.prompt_text for row in rows],
                [row.answer_text for row in rows],
                [row.task.single_rubric for row in rows],
                [row.reference_text for row in rows],
            )
            started = time.perf_counter()
            judge.grade(*columns)
            yield f"Judge.grade, {count:,} rows of {name}: {count / (time.perf_counter() - started):,.0f} a second"


def commands(counts: Sequence[int], names: Sequence[str], discount: bool) -> Iterator[str]:
    """Short rows, so that our own time and memory for each row show."""

    def texts(i: int, n: int) -> list[str]:
        return [f"Answer {i}, version {k}." for k in range(n)]

    fields: dict[str, Callable[[int], dict[str, Any]]] = {
        "score": lambda i: {"completion": texts(i, 1)[0]},
        "compare": lambda i: dict(zip(("completion_a", "completion_b"), texts(i, 2), strict=True)),
        "best-of-n": lambda i: {"completions": texts(i, 8)},
        "pairs": lambda i: {"completions": texts(i, 8)},
        "audit": lambda i: {"completion": texts(i, 1)[0], "label": 1 + i % 5},
    }
    with _instant_server(even=discount) as url:
        for name, count in itertools.product(names, counts):
            with tempfile.TemporaryDirectory() as folder:
                with (source := Path(folder) / "in.jsonl").open("w") as file:
                    file.writelines(
                        json.dumps({"prompt": f"Question {i // 4}"} | fields[name](i)) + "\n" for i in range(count)
                    )
                flags = f"-o {folder}/out.jsonl --cache {folder}/cache --url {url} --feedbacks 0"
                flags += " --discount-appeals" if discount else " --no-discount-appeals"
                seconds, megabytes, _ = _measured("-m", "prometheus_reward.cli", name, str(source), *flags.split())
            yield f"{name}, {count:,} rows: {seconds:.1f} s, {megabytes:,.0f} MiB"


def trainers(counts: Sequence[int], discount: bool) -> Iterator[str]:
    """`dpo` and `distill` for two steps of a toy model, so that sampling, judging and our handling of rows show."""
    from transformers import AutoModelForCausalLM, MistralConfig

    model, sizes = loads.mistral_tokenizer(), {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(MistralConfig(**sizes, num_attention_heads=8)).save_pretrained(model)
    with _instant_server() as url:
        for name, count in itertools.product(("dpo", "distill"), counts):
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder) / "in.jsonl"
                source.write_text("".join(json.dumps({"prompt": f"Question {i}"}) + "\n" for i in range(count)))
                flags = f"""--model_name_or_path {model} --dataset_name {source} --output_dir {folder}/out
                    --judge_url {url} --feedbacks 0 --num_generations 4 --max_completion_length 8 --max_steps 2
                    --discount_appeals {discount}"""
                extra = f"--policy {model} --heldout_share 0" * (name == "distill")
                seconds, megabytes, _ = _measured("-m", "prometheus_train", name, *flags.split(), *extra.split())
            yield f"{name}, {count:,} prompts: {seconds:.1f} s, {megabytes:,.0f} MiB"


def ppo_step(model: str) -> Iterator[str]:
    """With a reward that costs nothing. The first rollout is left out."""
    results = {}
    for kind in ("GRPO", "PPO"):
        with tempfile.TemporaryDirectory() as folder:
            _, megabytes, output = _measured("-c", _STEP, kind, model, folder)
        seconds, on_gpu = map(float, output.splitlines()[-1].split())
        results[kind] = seconds, on_gpu or megabytes
        yield f"{kind}: {seconds:.2f} s a step, {on_gpu or megabytes:,.0f} MiB at the peak"
    yield "PPO / GRPO: {:.2f} in time, {:.2f} in memory".format(
        *(p / g for p, g in zip(results["PPO"], results["GRPO"], strict=True))
    )


def startup() -> Iterator[str]:
    for words in (["-c", "import prometheus_reward"], ["-m", "prometheus_reward.cli", "--help"]):
        yield f"python {' '.join(words)}: {statistics.median(_measured(*words)[0] for _ in range(7)):.2f} s"

    with _instant_server(even=True) as url, tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "in.jsonl"
        rows = [{"prompt": f"Question {i}", "completion": f"Answer {i}."} for i in range(8)]
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        environment = os.environ | {"PROMETHEUS_REWARD_CACHE": f"{folder}/cache.sqlite"}  # With no tokenizer in it.
        job = ["-m", "prometheus_reward.cli", "score", str(source), "--url", url, "--no-cache", "-o"]
        first, *later = [_measured(*job, f"{folder}/{i}.jsonl", environment=environment)[0] for i in range(8)]
    yield f"score, {len(rows)} rows: {first:.2f} s the first time, then {statistics.median(later):.2f} s"


def _measured(*words: str, environment: dict[str, str] | None = None) -> tuple[float, float, str]:
    """A Python process's seconds, peak memory in MiB, and output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words], stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(errors.read()[-2000:])
        return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output.read()


@contextmanager
def _instant_server(even: bool = False) -> Iterator[str]:
    command = [sys.executable, str(_SCRIPTS / "mock_vllm.py"), loads.mistral_tokenizer(), "0"]
    if even:
        command.append("--even")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().strip()
        finally:
            server.kill()
