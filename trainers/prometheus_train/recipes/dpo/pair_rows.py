"""The rows of a file of pairs, checked and in the form that `DPOTrainer` takes."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from prometheus_reward.engines import PolicyPrompt
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs import CUT_OFF, TEMPLATE_DATE
from prometheus_reward.rows import answer_of, in_one_form
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.prompts import problem_with_prompt

logger = logging.getLogger(__name__)

SIDES = ("chosen", "rejected")
PAIR = ("prompt", *SIDES)


def problem_with_row(row: Mapping[str, Any]) -> str | None:
    """Return what is wrong with a row that holds a pair or only a prompt, or None."""
    if problem := problem_with_prompt(row):
        return problem
    for side in SIDES:
        if side in row:
            answer = answer_of(row[side], row["prompt"])
            if isinstance(answer, Failure):
                return f"{side} is a {answer.message}"
            if not answer.turns:
                return f"{side} has no messages"
    return None


def are_pairs(rows: Rows) -> bool:
    return set(PAIR) <= rows[0].keys()


def for_training(rows: Rows) -> Rows:
    pairs = [_pair(row) for row in rows]
    if ignored := sum(isinstance(pair["prompt"], str) and bool(pair["chat_template_kwargs"]) for pair in pairs):
        logger.warning("%d pairs are plain text, so their `chat_template_kwargs` have no effect.", ignored)
    return pairs


def shown_to_policy(pair: Mapping[str, Any]) -> PolicyPrompt:
    """Return the pair's prompt as the policy sees it, with the date on which it was sampled if it names one."""
    return replace(PolicyPrompt.of_row(pair), date=_template_date(pair))


def _template_date(row: Mapping[str, Any]) -> datetime | None:
    date = row.get(TEMPLATE_DATE)
    try:
        return datetime.fromisoformat(str(date)) if date else None
    except ValueError:
        raise InputError(f"`{TEMPLATE_DATE}` must be a date such as 2026-01-31, not {date!r}.") from None


def _pair(row: dict[str, Any]) -> dict[str, Any]:
    shown = PolicyPrompt.of_row(row)
    prompt, completions = in_one_form(row["prompt"], [row[side] for side in SIDES], has_tools=bool(shown.tools))
    pair: dict[str, Any] = {"prompt": prompt, "tools": shown.tools, "chat_template_kwargs": shown.template_options}
    pair[TEMPLATE_DATE] = _template_date(row)
    for side, completion in zip(SIDES, completions, strict=True):
        is_cut_off = str(row.get(f"{side}_{CUT_OFF}")).lower() in ("true", "1")  # In a CSV file it is text.
        pair |= {side: completion, f"{side}_{CUT_OFF}": is_cut_off}
    return pair
