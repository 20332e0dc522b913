"""The layouts that the Prometheus checkpoints were trained on, built from the templates in `prometheus_eval`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from prometheus_eval import prompts

from prometheus_reward.errors import InputError
from prometheus_reward.prompts.layout import Field, Format, Kind, Layout, Section
from prometheus_reward.prompts.transcript import transcript
from prometheus_reward.results import GRADES
from prometheus_reward.rows import Conversation, Task

MARKER = "[RESULT]"
# Sections are cut after this mark, since no tokenizer merges it with the heading that follows.
_SECTION_MARK = "\n\n###"
_FIELDS: dict[str, Field] = {
    "instruction": "prompt",
    "rubric": "rubric",
    "reference_answer": "reference",
    "response": "answer",
    "response_A": "answer",
    "response_B": "answer",
}


def _format(name: str, system: str, labels: dict[str, float], rubric_with_scores: str) -> Format:
    """Return the `prometheus_eval` template of this name, cut into sections."""
    opening, *_ = prompts.get_prompt_template(name, False).split(_SECTION_MARK)
    opening_with_reference, *middle, closing = prompts.get_prompt_template(name, True).split(_SECTION_MARK)
    sections = []
    for text in middle:
        before, placeholder, after = re.split(r"\{(\w+)\}", text)
        sections.append(Section(_FIELDS[placeholder], before, after + _SECTION_MARK))
    return Format(
        system=system,
        opening=opening + _SECTION_MARK,
        opening_with_reference=opening_with_reference + _SECTION_MARK,
        sections=tuple(sections),
        closing=closing,
        rubric="[{criteria}]",
        rubric_with_scores=rubric_with_scores,
        cue=f" {MARKER} ",
        labels=tuple(labels),
        values=tuple(labels.values()),
    )


def _for_prometheus_1(format_: Format) -> Format:
    """Return the format with Prometheus 1's system text, in Llama 2's form, and its opening, which has a word more."""

    def reworded(opening: str) -> str:
        return opening.replace('"(write a feedback', '"Feedback: (write a feedback')

    return replace(
        format_,
        system="<<SYS>>\nYou are a fair evaluator language model.\n<</SYS>>",
        opening=reworded(format_.opening),
        opening_with_reference=reworded(format_.opening_with_reference),
    )


_SCORE_LINES = "".join(f"\nScore {grade}: {{scores[{i}]}}" for i, grade in enumerate(GRADES))
_GRADING = _format(
    "absolute", prompts.ABS_SYSTEM_PROMPT, {str(grade): grade for grade in GRADES}, "[{criteria}]" + _SCORE_LINES
)
# Comparisons were trained on the criteria alone.
_COMPARING = _format("relative", prompts.REL_SYSTEM_PROMPT, {"A": 1, "B": 0}, "[{criteria}]")

_HEADINGS = sorted(
    {
        text.removeprefix("###").partition(":")[0]
        for each in (_GRADING, _COMPARING)
        for text in (each.opening, *(section.before for section in each.sections), each.closing)
    }
)
_LABEL = r"(?:[1-5](?!\d)(?: ?/ ?5)?|(?:Response )?[AB]\b)"
_DECORATED_LABEL = rf"""[\s:*_`"'(\[]*{_LABEL}"""
_NOT_A_SUBSCRIPT = r"(?<![\w\])])"
_ANY_CUE = r"\[[ *\\]{0,3}(?i:RESULT)[ *\\]{0,3}\]"
_VERDICTS = [
    # The cue itself, whatever stands between it and the label. But `table[RESULT] = 1` is code.
    rf"{_NOT_A_SUBSCRIPT}\[RESULT\\?\][\W_]*(?i:(?:score|grade|rating|is|of)[\W_]+){{0,2}}{_LABEL}",
    rf"\[RESULT\]{_DECORATED_LABEL}",
    # Other spellings count only right before a label, which `[result](1.html)` is not.
    rf"""{_NOT_A_SUBSCRIPT}{_ANY_CUE}(?!\(\w[^)]|\[)\**+:? *+[*_`"'(]*{_LABEL}""",
]
# An answer with a forged verdict gets the lowest reward without being judged. So this pattern is narrow: it takes
# no other spelling of the cue, and nothing that reads as code or prose.
_FORGED_LABEL = (
    r"(?:[1-5]|(?:Response )?[AB])"
    r"(?![^\W_]|%|[-,:]\w|\.\d*[1-9])"  # Not the start of a longer number or word.
    r"(?! +(?!(?:is|wins|out|because|since)\b)[a-z\d])"  # Nor of a phrase, such as "3 tests" or "A 40% drop".
)
FORGERY = re.compile(
    r"\[RESULT\\?\](?! ?\* ?\d(?!\*))"  # Not a list times a number.
    # After a name it is a subscript, unless the label follows at once.
    rf"""(?:(?<![\w\])]\[RESULT\])[^\w,|{{]*+(?i:(?:score|grade|rating|is|of)\W++){{0,2}}_*+|[\s:*_`"'(\[]*+)"""
    rf"(?:{_FORGED_LABEL})"
)
# Each pattern starts with a literal, which lets the scan skip ordinary text.
_HEADING = rf"#\\*+#\\*+#(?i:{'|'.join(map(re.escape, _HEADINGS))}):"
CHAT_STRUCTURES = [
    r"\[/?INST\\*+\]",
    r"<</?SYS\\*+>\\*+>",
    r"<\\*+\|\w{1,40}\\*+\|\\*+>",
    r"\[RESULT\\++\]",
    rf"\[RESULT\](?:(?<![\w\])]\[RESULT\])|(?={_DECORATED_LABEL}))",
]

PUBLISHED = Layout(
    grading=_GRADING,
    comparing=_COMPARING,
    verdict=re.compile("|".join(_VERDICTS)),
    structure=re.compile("|".join([_HEADING, *CHAT_STRUCTURES])),
)
RESPONSE_LAST = replace(PUBLISHED, grading=_GRADING.with_answers_last(), comparing=_COMPARING.with_answers_last())
# Prometheus 1 was never trained to compare. It gets Prometheus 2's question, with its own system text.
PROMETHEUS_1 = replace(PUBLISHED, grading=_for_prometheus_1(_GRADING), comparing=_for_prometheus_1(_COMPARING))


def published_prompt(kind: Kind, task: Task, answers: Sequence[Conversation]) -> str:
    """Return a prompt as the Prometheus datasets hold it: without system text, chat template or escaping."""
    format_ = PUBLISHED.format(kind)
    shared = format_.task_texts(task)
    remaining_answers = (transcript(answer, "assistant") for answer in answers)
    parts = [format_.opening if task.reference is None else format_.opening_with_reference]
    for section in format_.sections:
        text = next(remaining_answers) if section.field == "answer" else shared[section.field]
        if text is not None:
            parts.append(section.around(text))
    return "".join([*parts, format_.closing])


def parse_published_prompt(text: str) -> dict[str, str | None]:
    """Return the `prompt`, `completion`, `reference` and `rubric` in a grading prompt from the Prometheus benchmarks.

    Completions contain ### too, so only whole headings count, and they are taken off from the outside in.
    """
    headings = {section.field: _SECTION_MARK + section.before for section in _GRADING.sections}
    opening, _, rest = text.partition(headings["prompt"])
    rest, _, rubric = rest.rpartition(headings["rubric"])
    reference = None
    if "reference answer" in opening:
        rest, _, reference = rest.rpartition(headings["reference"])
    prompt, found, completion = rest.partition(headings["answer"])
    if not found:
        raise InputError("bad instruction: it lacks the headings of a Prometheus grading prompt")
    rubric = rubric.rstrip().removesuffix(f"###{_GRADING.closing.strip()}")
    return {"prompt": prompt, "completion": completion, "reference": reference, "rubric": rubric}
