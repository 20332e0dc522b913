"""Runs in OpenRLHF's environment: its own code renders each prompt, and asks the reward server about the sample."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

from openrlhf.datasets.prompts_dataset import preprocess_data
from openrlhf.utils.agent import SingleTurnAgentExecutor
from transformers import AutoTokenizer

job = json.loads(Path(sys.argv[1]).read_text())
tokenizer = AutoTokenizer.from_pretrained(job["policy"])


async def scored(executor, row):
    async def generate(*_, **__):
        ids = tokenizer.encode(row["written"], add_special_tokens=False)
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, finish_reason="stop", logprobs=None)])

    prompt, label = preprocess_data(row, None, "prompt", "label", tokenizer.apply_chat_template)
    sampling, engine = SimpleNamespace(max_tokens=64, logprobs=None), SimpleNamespace(generate=generate)
    output = await executor.execute(prompt, label, sampling, job["max_length"], tokenizer, engine)
    return {"reward": output["reward"], "score": output["scores"], "logs": output["extra_logs"]}


async def main():
    executor = SingleTurnAgentExecutor([job["url"]])
    Path(sys.argv[2]).write_text(json.dumps(await asyncio.gather(*(scored(executor, row) for row in job["rows"]))))


asyncio.run(main())
