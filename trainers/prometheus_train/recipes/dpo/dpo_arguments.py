"""The keys that only the DPO recipe has."""

from dataclasses import dataclass

from prometheus_reward import InputError
from prometheus_reward.judging import DEFAULT_MIN_GAP, check_method
from prometheus_train.recipes import failures, prompts
from prometheus_train.setting import setting


@dataclass
class RoundArguments:
    rounds: int | None = setting(
        None, "Rounds of sampling, judging and training. Default: 1, unless the data are pairs."
    )
    num_generations: int = setting(8, "Samples for each prompt.")
    max_completion_length: int = setting(1024, "The most tokens in a sample.")
    temperature: float = setting(1.0, "The temperature for sampling.")
    top_p: float = setting(1.0, "The top_p for sampling.")
    method: str = setting("absolute", "How the judge scores completions: absolute or pairwise.")
    all_pairs: bool = setting(False, "Train on every pair, not only the best against the worst.")
    min_gap: float = setting(DEFAULT_MIN_GAP, "The least reward gap of a pair.")
    reference_policy: str = setting("start", "DPO's reference: start, or previous for each round's own start.")
    max_failure_rate: float = failures.max_failure_rate_key("prompts or pairs")
    heldout_samples: int = setting(1, "Completions for each held-out prompt.")

    def __post_init__(self) -> None:
        check_method(self.method)
        prompts.check_samples(self.heldout_samples)
        if self.reference_policy not in ("start", "previous"):
            raise InputError(f"`reference_policy` must be start or previous, not {self.reference_policy!r}.")
        if self.num_generations < 2 or (self.rounds is not None and self.rounds < 1):
            raise InputError("`num_generations` must be at least 2, and `rounds` at least 1.")


@dataclass
class VLLMArguments:
    """The vLLM keys of TRL's online trainers, which `DPOConfig` lacks. They may change when a run resumes."""

    use_vllm: bool = setting(False, "Sample with vLLM.")
    vllm_mode: str = setting("colocate", "colocate, for a vLLM in each rank, or server.")
    vllm_model_impl: str = setting("vllm", "colocate: whose code runs the model, vllm or transformers.")
    vllm_gpu_memory_utilization: float = setting(0.3, "colocate: vLLM's share of each GPU.")
    vllm_max_model_length: int | None = setting(None, "colocate: the longest prompt with its completion.")
    vllm_enable_sleep_mode: bool = setting(True, "colocate: vLLM gives its share back while the policy trains.")
    vllm_server_base_url: str | None = setting(None, "server: its address, in place of the host and the port.")
    vllm_server_host: str = setting("127.0.0.1", "server: its host.")
    vllm_server_port: int = setting(8000, "server: its port, which can't be the judge's.")
    vllm_server_timeout: float = setting(240.0, "server: seconds to wait for it to start.")
    vllm_group_port: int = setting(51216, "server: the port over which it gets the weights.")

    def __post_init__(self) -> None:
        if self.vllm_mode not in ("colocate", "server"):
            raise InputError(f"`vllm_mode` must be colocate or server, not {self.vllm_mode!r}.")

    @property
    def server_url(self) -> str:
        return self.vllm_server_base_url or f"http://{self.vllm_server_host}:{self.vllm_server_port}"
