"""The judge's prompt: its layout as data, and the templates that turn tasks and answers into token ids."""

from prometheus_reward.prompts import decoys
from prometheus_reward.prompts.criteria import question_about
from prometheus_reward.prompts.layout import Format, Kind, Layout
from prometheus_reward.prompts.layouts import LAYOUTS, is_layout_file, load_layout
from prometheus_reward.prompts.prometheus import FORGERY, MARKER, PUBLISHED, parse_published_prompt, published_prompt
from prometheus_reward.prompts.template import Case, Misfit, Template
from prometheus_reward.prompts.transcript import transcript

__all__ = [
    "FORGERY",
    "LAYOUTS",
    "MARKER",
    "PUBLISHED",
    "Case",
    "Format",
    "Kind",
    "Layout",
    "Misfit",
    "Template",
    "decoys",
    "is_layout_file",
    "load_layout",
    "parse_published_prompt",
    "published_prompt",
    "question_about",
    "transcript",
]
