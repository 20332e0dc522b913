"""What each rank runs in test_dpo_sampling.py: dpo_vllm_worker.py FLAGS"""

import sys

import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from prometheus_reward.engines import Request, Sampling
from prometheus_reward.runtime import loop
from prometheus_train.recipes import dpo
from prometheus_train.recipes.dpo.vllm_policy import VLLMPolicy

NOISE = 0.05  # vLLM computes in 16 bits.
open_engine, log_probs_of_policies = VLLMPolicy.engine, []


def checked_engine(self, policy):
    engine = open_engine(self, policy)
    tokens = engine.tokenizer.encode("Question 1, and what is the answer to it?")
    ids = tokens.tolist()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(policy.name)(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    settings = SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = self._thread.submit(engine._llm.generate, [{"prompt_token_ids": ids}], settings).result()
    by_vllm = [each[token].logprob for each, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(by_vllm), expected, rtol=0, atol=NOISE)
    log_probs_of_policies.append(expected)

    requests = [Request(tokens, seed=seed) for seed in (1, 2, 1)]
    first, other, again = loop.run(engine.sample(requests, Sampling(4, 3)))
    assert first == again != other
    assert len({tuple(sample.tokens) for sample in first}) == 4
    assert all(sample.finished == (len(sample.tokens) < 3) for sample in first)
    return engine


VLLMPolicy.engine = checked_engine
dpo.main("dpo", sys.argv[1:])

before, round_one, evaluated, round_two, after = log_probs_of_policies
assert torch.equal(before, round_one) and torch.equal(evaluated, round_two)
assert min((round_two - round_one).abs().max(), (after - round_two).abs().max()) > 4 * NOISE
