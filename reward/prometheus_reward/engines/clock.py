"""Stopping the clock that a chat template reads."""

from datetime import datetime

TEMPLATE_CLOCK = "strftime_now"
"""The function through which a chat template reads the date."""
_FIELDS = ["%-d", "%-m", *(f"%{letter}" for letter in "YymdebBaAHMS")]


def clock_that_says(expression: str) -> str:
    """Jinja to put before a template. A template's arguments can't be functions, so a macro replaces the clock."""
    return f"{{%- macro {TEMPLATE_CLOCK}(format) -%}}{{{{ {expression} }}}}{{%- endmacro %}}"


def clock_stopped_at(date: datetime) -> str:
    return clock_that_says("format" + "".join(f" | replace('{each}', '{date.strftime(each)}')" for each in _FIELDS))
