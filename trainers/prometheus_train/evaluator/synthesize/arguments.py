"""The keys of a synthesis recipe."""

from dataclasses import dataclass, field

from prometheus_reward import InputError
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampling, Source
from prometheus_train.setting import setting


@dataclass
class SynthesisArguments:
    output_dir: str = field(metadata={"help": "Where the collections and report.json go."})
    teacher: str | None = setting(None, "A chat model's hub name or folder.")
    teacher_url: list[str] | None = setting(
        None, "vLLM servers with the teacher. Without one, it runs in this process."
    )
    teacher_dtype: str | None = setting(None, "For a teacher in this process.")
    seed_rubrics: list[str] | None = setting(None, "Names or files of rubrics with five scores. Default: the built-in.")
    topics: list[str] | None = setting(None, "What the instructions are about. Default: ten everyday topics.")
    num_rubrics: int = setting(1000, "How many rubrics to grow the seeds into.")
    max_similarity: float = setting(0.7, "A rubric or instruction with a higher ROUGE-L to an earlier one is dropped.")
    test_share: float = setting(0.05, "The share of rubrics that is held out, each with its paraphrases.")
    instructions_per_rubric: int = setting(20, "Each gives five graded rows and ten pairs.")
    response_words: int = setting(150, "The length asked of every response, whatever its grade.")
    critique_words: int = setting(120, "The length allowed to a critique or an instruction.")
    max_tokens: int = setting(1024, "The teacher's longest answer.")
    temperature: float = setting(1.0, "Of the teacher.")
    attempts: int = setting(4, "Tries for each piece of text before it is dropped.")
    seed: int = setting(0, "With the recipe, it decides all that the teacher is asked.")

    def __post_init__(self) -> None:
        if self.teacher is None and not self.teacher_url:
            raise InputError("Name a `teacher` or a `teacher_url`.")
        if min(self.num_rubrics, self.instructions_per_rubric, self.attempts) < 1 or not 0 <= self.test_share < 1:
            raise InputError("The counts must be positive, and `test_share` at least 0 and below 1.")

    def teacher_policy(self) -> Policy:
        urls = tuple(self.teacher_url or ())
        source = Source(self.teacher, urls, dtype=self.teacher_dtype, key_variable=POLICY_KEY_VARIABLE)
        return Policy(source, Sampling(1, self.max_tokens, self.temperature, top_p=0.9))
