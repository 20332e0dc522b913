"""Sampling from a saved policy, which `DPOTrainer` doesn't do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trl import DPOConfig

from prometheus_reward.engines import Engine, Policy, Sampler, Sampling, Source
from prometheus_reward.errors import Failure
from prometheus_reward.rewards import Sampled
from prometheus_reward.runtime import Ranks, Store, loop
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.dpo_arguments import RoundArguments
from prometheus_train.recipes.dpo.memory import free_memory
from prometheus_train.recipes.dpo.vllm_policy import VLLMPolicy
from prometheus_train.recipes.prompts import in_trl_form
from prometheus_train.recipes.saved_model import SavedModel


@dataclass(frozen=True)
class Samplers:
    round_args: RoundArguments
    args: DPOConfig
    vllm: VLLMPolicy | None

    @contextmanager
    def turn_of(self, policy: str) -> Iterator[None]:
        """Prepare `policy` for sampling, so that `open` can be called within the block. Every rank must enter it."""
        if self.vllm:
            self.vllm.load(SavedModel.of(policy, self.args))
        yield
        if self.vllm:
            self.vllm.sleep()

    def open(self, policy: str, samples: int, seed: int, store: Store | None = None) -> Sampler:
        round_args = self.round_args
        sampling = Sampling(samples, round_args.max_completion_length, round_args.temperature, round_args.top_p)
        # TRL trains on a plain prompt without the chat template, so it is sampled without, too.
        settings = Policy(Source(policy), sampling, chat=False)
        return loop.run(Sampler.on(self._engine(SavedModel.of(policy, self.args)), settings, seed, store))

    def sample_heldout(self, policy: str, rows: Rows) -> list[Sampled | None]:
        """Return `heldout_samples` completions for each row, which are None for a row that can't be sampled."""
        if not rows:
            return []
        ranks, samples = Ranks(), self.round_args.heldout_samples
        own_prompts = [in_trl_form(row) for row in ranks.share(rows)]
        with self.turn_of(policy):
            sampler = self.open(policy, samples, self.args.seed)
            all_sampled = ranks.gather(loop.run(sampler.sample(own_prompts)))
        completions: list[Sampled | None] = []
        for sampled in all_sampled:
            if isinstance(sampled, Failure):
                completions += [None] * samples
            else:
                completions += [Sampled(each.text, each.answer) for each in sampled.completions]
        return completions

    def _engine(self, policy: SavedModel) -> Engine:
        if self.vllm:
            return self.vllm.engine(policy)
        free_memory()
        return policy.engine(self.args.device, "bfloat16" if self.args.bf16 else None)
