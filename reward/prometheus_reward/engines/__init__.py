"""Running a model on token ids, in this process or under vLLM. Engines know nothing of rubrics."""

from prometheus_reward.engines import hub
from prometheus_reward.engines.completions import AnswerReader, CompletionReader, PolicyPrompt
from prometheus_reward.engines.identity import Probe, open_cache
from prometheus_reward.engines.protocol import Engine, Request, Sample, Sampling, Source
from prometheus_reward.engines.sampler import POLICY_KEY_VARIABLE, Policy, Sampler, Samples
from prometheus_reward.engines.scheduler import Scheduler
from prometheus_reward.engines.tokenizer import (
    MAX_CHARACTERS_PER_TOKEN,
    Tokenizer,
    Tokens,
    clock_stopped_at,
    clock_that_says,
)
