"""From the judge's label probabilities to grades, comparisons, rankings and preference pairs."""

from prometheus_reward.judging import tournaments
from prometheus_reward.judging.preferences import (
    DEFAULT_MIN_GAP,
    Preferences,
    in_prompts_form,
    preferences,
    split_prompt,
)
from prometheus_reward.judging.session import Answer, Judging, MaybeTask
from prometheus_reward.judging.settings import DEFAULT_JUDGE, Layout, Settings, model_defaults, write_defaults
from prometheus_reward.judging.tally import Tally
from prometheus_reward.judging.tournaments import MAX_CANDIDATES, Method

__all__ = [
    "DEFAULT_JUDGE",
    "DEFAULT_MIN_GAP",
    "MAX_CANDIDATES",
    "Answer",
    "Judging",
    "Layout",
    "MaybeTask",
    "Method",
    "Preferences",
    "Settings",
    "Tally",
    "in_prompts_form",
    "model_defaults",
    "preferences",
    "split_prompt",
    "tournaments",
    "write_defaults",
]
