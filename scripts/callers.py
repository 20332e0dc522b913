"""The throughput of many callers with one sample each, against one batched call. See docs/speed.md."""

import argparse
import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from mock_vllm import MockVLLM, even_probs
from prometheus_reward import Judge, JudgeReward
from prometheus_reward.engines import Tokenizer
from prometheus_reward.integrations.verl import compute_score
from real_vllm import RealVLLM
from reward_server import reward_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Samples = list[tuple[str, str]]
_GROUP = 8
# The judge's fastest setting, at which our own cost shows the most.
_OPTIONS: dict[str, Any] = {"feedbacks": 0, "layout": "response-last", "discount_appeals": False}
_FLAGS = ["--feedbacks", 0, "--layout", "response-last", "--no-discount-appeals", "--policy", MODEL]
_WORDS = "the a river stone carries light over many small towns and people often wonder why it turns north"


def fresh_samples(count: int, rng: random.Random) -> Samples:
    """No two loads share a prompt or a sentence, so that none finds another's in a cache."""

    def text(words: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=words)).capitalize() + "."

    prompts = [text(30) for _ in range(count // _GROUP)]
    return [(prompt, text(20)) for prompt in prompts for _ in range(_GROUP)]


def ways_to_ask(url: str, address: str) -> dict[str, Callable[[Samples], Any]]:
    reward, tokenizer = JudgeReward(Judge(url=url, **_OPTIONS)), Tokenizer(MODEL)

    async def as_verl(samples: Samples) -> None:
        await asyncio.gather(*(compute_score("", c, "", {"prompt": p}, url=url, **_OPTIONS) for p, c in samples))

    async def post(prompt: str, completion: str) -> None:
        """With a connection of its own, as OpenRLHF does."""
        chat = tokenizer.chat([{"role": "user", "content": prompt}])
        body = {"query": [chat + completion], "prompts": [chat], "labels": [""]}
        async with aiohttp.ClientSession() as session, session.post(f"http://{address}/get_reward", json=body) as reply:
            reply.raise_for_status()

    async def as_openrlhf(samples: Samples) -> None:
        await asyncio.gather(*(post(*sample) for sample in samples))

    return {
        "One batched call": lambda samples: reward(*zip(*samples, strict=True)),
        "compute_score": lambda samples: asyncio.run(as_verl(samples)),
        "serve-rewards": lambda samples: asyncio.run(as_openrlhf(samples)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=256)
    parser.add_argument("--mock", action="store_true", help="A judge that takes no time, which shows our own cost.")
    args = parser.parse_args()

    rng = random.Random(0)
    judge = MockVLLM(MODEL, even_probs, fingerprint="mock") if args.mock else RealVLLM(MODEL)
    with judge, reward_server("--url", judge.url, *_FLAGS) as (address, _):
        rates: list[float] = []
        for name, ask in ways_to_ask(judge.url, address).items():
            ask(fresh_samples(_GROUP, rng))  # Connects and warms up.
            samples = fresh_samples(args.callers, rng)
            started = time.perf_counter()
            ask(samples)
            rates.append(len(samples) / (time.perf_counter() - started))
            print(f"{name}: {rates[-1]:,.1f} samples a second, {rates[-1] / rates[0]:.0%}", flush=True)


if __name__ == "__main__":
    main()
