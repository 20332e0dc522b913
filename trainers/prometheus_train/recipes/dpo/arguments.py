"""The keys that only the DPO recipe has."""

from dataclasses import dataclass

from prometheus_reward import InputError
from prometheus_reward.judging import DEFAULT_MIN_GAP, check_method
from prometheus_train.recipes import failures, heldout
from prometheus_train.setting import setting


@dataclass
class RoundArguments:
    rounds: int | None = setting(
        None, "Rounds of sampling, judging and training. Default: 1, unless the data are pairs."
    )
    num_generations: int = setting(8, "Samples for each prompt.")
    max_completion_length: int = setting(1024, "The longest sample.")
    temperature: float = setting(1.0, "Of the samples.")
    top_p: float = setting(1.0, "Of the samples.")
    method: str = setting("absolute", "absolute or pairwise.")
    all_pairs: bool = setting(False, "Every pair, not only the best against the worst.")
    min_gap: float = setting(DEFAULT_MIN_GAP, "The least reward gap of a pair.")
    reference_policy: str = setting("start", "DPO's reference: start, or previous for each round's own start.")
    max_failure_rate: float = failures.max_failure_rate_key("prompts or pairs")
    heldout_samples: int = setting(1, "Completions for each held-out prompt.")

    def __post_init__(self) -> None:
        check_method(self.method)
        heldout.check_samples(self.heldout_samples)
        if self.reference_policy not in ("start", "previous"):
            raise InputError(f"`reference_policy` must be start or previous, not {self.reference_policy!r}.")
        if self.num_generations < 2 or (self.rounds is not None and self.rounds < 1):
            raise InputError("`num_generations` must be at least 2, and `rounds` at least 1.")
