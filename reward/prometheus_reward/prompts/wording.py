"""The wording that the Prometheus checkpoints were trained on, from their makers' package."""

from typing import Literal

from prometheus_eval import prompts

Format = Literal["absolute", "relative"]

MARKER = "[RESULT]"
LABELS: dict[Format, str] = {"absolute": "12345", "relative": "AB"}
SYSTEM: dict[Format, str] = {"absolute": prompts.ABS_SYSTEM_PROMPT, "relative": prompts.REL_SYSTEM_PROMPT}


def sections(format_: Format, with_reference: bool) -> list[str]:
    """The template cut after each `###`: the task, one section for each field, and the cue for the feedback."""
    first, *middle, last = prompts.get_prompt_template(format_, with_reference).split("\n\n###")
    return [f"{section}\n\n###" for section in (first, *middle)] + [last]


HEADINGS = sorted(
    {
        section.removeprefix("###").partition(":")[0]
        for format_ in LABELS
        for section in sections(format_, with_reference=True)
    }
)
