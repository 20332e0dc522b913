"""What each rank runs in test_vllm_sampling.py: sampling_worker.py ENGINE MODEL FOLDER URL"""

import sys

import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM
from trl.generation.vllm_generation import VLLMGeneration

from cpu_fsdp import use_fsdp
from toy import logged, ppo
from watched_ranks import check_a_watched_run

engine, model, folder, url = sys.argv[1:]
PartialState(cpu=True)


def use_stand_in_for_vllm():
    """A plain copy of the policy. Like vLLM, it knows only the weights that it is sent, and refuses other names."""

    def start(self):
        self.copy = AutoModelForCausalLM.from_pretrained(model)

    def sync_weights(self):
        self.copy.load_state_dict(dict(self._iter_named_params()), strict=True)

    @torch.no_grad()
    def sample(self, prompt):
        tokens, log_probs = [], []
        for _ in range(self.max_completion_length):
            choice = torch.distributions.Categorical(logits=self.copy(torch.tensor([prompt + tokens])).logits[0, -1])
            token = choice.sample()
            tokens.append(token.item())
            log_probs.append([choice.log_prob(token).item()])
        return tokens, log_probs

    def generate(self, prompts, **_):
        self.sync_weights()  # Sleep has discarded them.
        completions, log_probs = zip(*(sample(self, prompt) for prompt in prompts), strict=True)
        return prompts, list(completions), list(log_probs), None, None

    VLLMGeneration._init_vllm = start
    VLLMGeneration.sync_weights = sync_weights
    VLLMGeneration.generate = generate
    VLLMGeneration.sleep = lambda self: None


def trainer_with_vllm(**settings):
    trainer = ppo(model, folder, use_vllm=True, vllm_max_model_length=64, num_iterations=1, max_steps=3, **settings)
    # As with `vllm_enable_sleep_mode`, the weights are sent for every rollout. The CPU build refuses that setting.
    trainer.vllm_generation.enable_sleep_mode = True
    return trainer


def check_that_vllm_followed(trainer):
    """The policy has moved far, so a rollout from old weights, or paired with another's, would show here."""
    gap = max(logged(trainer, "sampling/sampling_logp_difference/max"))
    assert gap < 0.15 < max(logged(trainer, "kl"))  # vLLM computes in 16 bits, so the gap isn't 0.


if engine == "stand-in":
    use_stand_in_for_vllm()
use_fsdp()

# Both of these sample right after a forward pass without a backward pass.
ahead = {"rollouts_ahead": 1, "learning_rate": 0.05, "save_strategy": "steps", "save_steps": 2}
whole = trainer_with_vllm(**ahead)
whole.train()
check_that_vllm_followed(whole)

with_lora = trainer_with_vllm(lora=True, learning_rate=0.3, eval_strategy="steps", eval_steps=2)
with_lora.train()
check_that_vllm_followed(with_lora)

# The last step trains on the rollout in the checkpoint, with the log-probabilities that vLLM gave it.
resumed = trainer_with_vllm(**ahead | {"save_strategy": "no"})
resumed.train(f"{folder}/checkpoint-2")
for name in ("loss", "sampling/sampling_logp_difference/mean"):
    assert logged(resumed, name)[-1] == logged(whole, name)[-1]

check_a_watched_run(model, folder, url, "--use_vllm true --vllm_max_model_length 64", exact=engine == "stand-in")
torch.distributed.barrier()
