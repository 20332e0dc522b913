"""The judge's prompt: its layout as data, and the templates that turn tasks and answers into token ids."""

from prometheus_reward.prompts import guards, wording
from prometheus_reward.prompts.guards import Rule
from prometheus_reward.prompts.template import Frame, Template

__all__ = ["Frame", "Rule", "Template", "guards", "wording"]
