"""Runs in verl's environment: its own code turns each sample into a call of the reward that the config names."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import hydra
import torch
import verl
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput, AgentLoopWorker
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

job = json.loads(Path(sys.argv[1]).read_text())


async def scored(worker, row):
    """The agent loop's stand-in has a reward worker in this process, where verl's has Ray's handles."""
    tokenizer = worker.input_tokenizer
    rendered = tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)
    prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (rendered, row["written"]))
    output = AgentLoopOutput(
        prompt_ids=prompt_ids, response_ids=ids, response_mask=[1] * len(ids), metrics=AgentLoopMetrics()
    )
    output.num_turns = row.get("turns", 2)
    agent = SimpleNamespace(
        reward_loop_worker_handles=[SimpleNamespace(compute_score=SimpleNamespace(remote=worker.compute_score))],
        _compute_multi_modal_inputs=lambda *_: {},
        _get_mm_processor_kwargs=lambda *_: {},
        _compute_position_ids=lambda input_ids, *_: torch.arange(input_ids.shape[1])[None],
    )
    columns = {"raw_prompt": row["prompt"], "data_source": "any", "extra_info": row.get("extra_info", {"index": 0})}
    columns |= {"reward_model": {"style": "model", "ground_truth": row["label"]}, **row.get("columns", {})}
    try:
        await AgentLoopWorker._compute_score(agent, [output], columns)
    except Exception as error:
        return {"error": str(error)}
    return {"reward": output.reward_score, "logs": output.extra_fields["reward_extra_info"]}


async def main():
    results = []
    for overrides, rows in job["runs"]:
        with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
            config = hydra.compose("ppo_trainer", [f"actor_rollout_ref.model.path={job['policy']}", *overrides])
        worker = RewardLoopWorker(config)
        results.append(await asyncio.gather(*(scored(worker, row) for row in rows)))
    Path(sys.argv[2]).write_text(json.dumps(results))


asyncio.run(main())
