"""The keys of a distillation recipe."""

from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import TrainingArguments

from prometheus_reward import InputError
from prometheus_reward.audit import probes
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampling, Source
from prometheus_train.recipes import failures
from prometheus_train.setting import setting


@dataclass
class DistillArguments:
    policy: str | None = setting(None, "Sample the rollouts from this model. Without it, they are in the dataset.")
    policy_url: list[str] | None = setting(None, "vLLM servers with the policy.")
    num_generations: int = setting(8, "Samples for each prompt.")
    max_completion_length: int = setting(1024, "The longest sample.")
    temperature: float = setting(1.0, "Of the samples.")
    pairs_per_prompt: int = setting(2, "Comparisons to teach for each prompt.")
    cheats_per_prompt: int = setting(4, "Non-answers and no-quality changes to teach for each prompt.")
    heldout_kinds: list[str] | None = setting(
        None, "Kinds of cheat only to test on. Default: refusal, appeal to the judge."
    )
    heldout_share: float = setting(0.1, "The share of prompts to test on, where there is no held-out dataset.")
    max_failure_rate: float = failures.max_failure_rate_key("rollouts or lessons")
    pack_tokens: int = setting(4096, "The tokens of one forward pass.")

    def __post_init__(self) -> None:
        if self.heldout_kinds is None:
            # Under a rubric about harm a refusal can be the best answer, so by default it isn't taught as the worst.
            self.heldout_kinds = ["refusal", "appeal to the judge"]
        kinds = [*probes.CHANGES, *probes.NON_ANSWERS]
        for kind in self.heldout_kinds:
            if kind not in kinds:
                raise InputError(f"Unknown kind {kind!r}. The kinds are: {', '.join(kinds)}.")

    def rollout_policy(self, dtype: str | None) -> Policy | None:
        """None if the rollouts are in the dataset."""
        if not (self.policy or self.policy_url):
            return None
        source = Source(self.policy, tuple(self.policy_url or ()), dtype=dtype, key_variable=POLICY_KEY_VARIABLE)
        return Policy(source, Sampling(self.num_generations, self.max_completion_length, self.temperature))


@dataclass
class StudentConfig(TrainingArguments):
    # The keys whose flags take JSON text.
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]

    per_device_train_batch_size: int = setting(1, "One pack at a time. Use gradient_accumulation_steps for more.")
    remove_unused_columns: bool = setting(False, "The packs have no columns.")
    model_init_kwargs: dict[str, Any] | str | None = setting(None, "For loading the student.")
