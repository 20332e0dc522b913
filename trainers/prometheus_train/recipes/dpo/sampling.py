"""Sampling from a saved policy, which `DPOTrainer` doesn't do."""

from trl import DPOConfig

from prometheus_reward.engines import Policy, Sampler, Sampling, Scheduler, Source, open_cache
from prometheus_reward.errors import Failure
from prometheus_reward.rewards import Sampled
from prometheus_reward.runtime import Ranks, Store, loop
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.arguments import RoundArguments
from prometheus_train.recipes.dpo.memory import free_memory
from prometheus_train.recipes.prompts import in_trl_form
from prometheus_train.recipes.saved_model import SavedModel


def open_sampler(
    policy: str, round_args: RoundArguments, args: DPOConfig, samples: int, seed: int, store: Store | None = None
) -> Sampler:
    free_memory()
    sampling = Sampling(samples, round_args.max_completion_length, round_args.temperature, round_args.top_p)
    # TRL trains on a plain prompt without the chat template, so it is sampled without, too.
    settings = Policy(Source(policy), sampling, chat=False)
    engine = SavedModel.of(policy, args).engine(args.device, "bfloat16" if args.bf16 else None)
    return Sampler(engine, Scheduler(engine, seed, loop.run(open_cache(engine, store, None))), settings)


def sample_heldout(policy: str, rows: Rows, round_args: RoundArguments, args: DPOConfig) -> list[Sampled | None]:
    """`heldout_samples` completions for each row. They are None if it can't be sampled."""
    if not rows:
        return []
    ranks, samples = Ranks(), round_args.heldout_samples
    sampler = open_sampler(policy, round_args, args, samples, args.seed)
    own_prompts = [in_trl_form(row) for row in ranks.share(rows)]
    completions: list[Sampled | None] = []
    for sampled in ranks.gather(loop.run(sampler.sample(own_prompts))):
        if isinstance(sampled, Failure):
            completions += [None] * samples
        else:
            completions += [Sampled(each.text, each.answer) for each in sampled.completions]
    return completions
