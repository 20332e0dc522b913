"""Loading the layout that an option names: a built-in one, or one from a YAML or JSON file."""

import functools
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import yaml

from prometheus_reward.errors import InputError
from prometheus_reward.prompts.layout import ESCAPED_CHARACTERS, Format, Kind, Layout, Section
from prometheus_reward.prompts.prometheus import CHAT_STRUCTURES, PROMETHEUS_1, PUBLISHED, RESPONSE_LAST
from prometheus_reward.results import GRADES, HIGHEST_GRADE, LOWEST_GRADE

_SUFFIXES = (".yaml", ".yml", ".json")
_Part = Kind | Literal["checking"]
_PLACEHOLDER = re.compile(r"\{(prompt|rubric|reference|answer)\}")
_REQUIRED_KEYS = {"prompt", "cue", "labels"}
_KEYS = _REQUIRED_KEYS | {"system", "rubric", "rubric_with_scores"}
# What a judge may add to its label: decimals, the scale, the rubric's words for that grade, a closing tag.
_AFTER_VERDICT = (
    rf"(?:\.\d+)?(?: ?/ ?{HIGHEST_GRADE}| out of {HIGHEST_GRADE})?\**(?: \([^()\n]*\)| [=-] [^.\n]*|</\w+>|\]+)?\.?\**"
)
_SCORE_LINES = "".join(f"\n{grade}: {{score{grade}}}" for grade in GRADES)


def load_layout(name: str) -> Layout:
    """Return the built-in layout of this name, or read the layout file at this path."""
    if is_layout_file(name):
        return _read_layout(Path(name), PLAIN.comparing)
    if name not in list(LAYOUTS):
        raise InputError(f"`layout` must be {', '.join(LAYOUTS)}, or a .yaml or .json file, not {name!r}.")
    return LAYOUTS[name]


def is_layout_file(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(_SUFFIXES)


def _read_layout(path: Path, comparing: Format | None = None) -> Layout:
    """Read a layout file. `comparing` is used if the file says only how to grade."""
    try:
        return _parse(path.expanduser().read_bytes(), path.suffix.lower(), comparing)
    except (OSError, RuntimeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Can't read the layout file {path}: {error}") from error


@functools.lru_cache(maxsize=16)  # The key is the file's content, so that an edit is seen.
def _parse(data: bytes, suffix: str, comparing: Format | None) -> Layout:
    # Both parsers keep `No` and `1` as text.
    if suffix == ".json":
        content = json.loads(data, parse_int=str, parse_float=str)
    else:
        content = yaml.load(data, yaml.BaseLoader)
    _check_keys(content, "it", required={"grading"}, known={"grading", "comparing", "checking"})
    if comparing is None or "comparing" in content:
        comparing = _format_of(content["comparing"], "comparing")
    layout = layout_of(_format_of(content["grading"], "grading"), comparing)
    if "checking" not in content:
        return layout
    return replace(layout, checking=layout_of(_format_of(content["checking"], "checking"), comparing))


def layout_of(grading: Format, comparing: Format) -> Layout:
    """Build a layout from two formats, deriving the patterns for its verdicts and its structure."""
    formats = (grading, comparing)
    verdicts = [_verdict_pattern(format_) for format_ in formats]
    markers = {marker for format_ in formats for section in format_.sections for marker in _markers(section)}
    structures = [
        *(_heading_pattern(marker) for marker in sorted(markers)),
        *(rf"{_with_backslashes(each.cue.strip())}(?=[\s*]*+{_any_label(each)})" for each in formats),
        *CHAT_STRUCTURES,
    ]
    return Layout(
        grading,
        comparing,
        verdict=re.compile("|".join([*verdicts, PUBLISHED.verdict.pattern])),
        structure=re.compile("|".join(structures)),
    )


def _format_of(content: Any, kind: _Part) -> Format:
    _check_keys(content, f"`{kind}`", _REQUIRED_KEYS, _KEYS)
    if wrong := [
        key for key in content if key != "labels" and not (isinstance(content[key], str) and content[key].strip())
    ]:
        raise InputError(f"`{wrong[0]}` of `{kind}` must be text. Put it in quotes.")
    opening, sections, closing = _split_into_sections(content["prompt"].strip(), kind)
    values = _label_values(content["labels"], kind)
    rubric = content.get("rubric", "{criteria}")
    with_scores = "{criteria}" + _SCORE_LINES if kind == "grading" else rubric
    return Format(
        opening=opening,
        opening_with_reference=opening,
        sections=sections,
        closing=closing,
        rubric=_rubric_wording(rubric, has_scores=False),
        rubric_with_scores=_rubric_wording(content.get("rubric_with_scores", with_scores), has_scores=True),
        cue=content["cue"],
        labels=tuple(values),
        values=tuple(values.values()),
        system_message=content.get("system"),
    )


def _check_keys(content: Any, name: str, required: set[str], known: set[str]) -> None:
    if not isinstance(content, Mapping) or not required <= content.keys():
        raise InputError(f"{name} must be a mapping with {', '.join(sorted(required))}.")
    if unknown := content.keys() - known:
        raise InputError(f"{name} has the unknown key {min(unknown)!r}. Its keys are {', '.join(sorted(known))}.")


def _split_into_sections(prompt: str, kind: _Part) -> tuple[str, tuple[Section, ...], str]:
    """Return the opening, a section for each paragraph from the first placeholder to the last, and the closing."""
    answers = 2 if kind == "comparing" else 1
    if Counter(_PLACEHOLDER.findall(prompt)) != {"prompt": 1, "rubric": 1, "reference": 1, "answer": answers}:
        raise InputError(
            f"the `prompt` of `{kind}` must have {{prompt}}, {{rubric}} and {{reference}} once each, and {{answer}} "
            f"{'once' if answers == 1 else 'twice'}. A row without a reference leaves that paragraph out."
        )
    sections = [_section(paragraph) for paragraph in re.split(r"(?<=\n\n)(?=\S)", prompt)]
    filled = [i for i, section in enumerate(sections) if section.field != "nothing"]
    first, end = filled[0], filled[-1] + 1
    opening = "".join(section.before for section in sections[:first])
    closing = "".join(section.before for section in sections[end:])
    return opening, tuple(sections[first:end]), closing


def _section(paragraph: str) -> Section:
    parts: list[Any] = _PLACEHOLDER.split(paragraph)
    if len(parts) == 1:
        return Section("nothing", paragraph, "")
    before, field, after, *others = parts
    if others or not before.strip():
        raise InputError(f"{{{field}}} needs a paragraph of its own, which starts with a heading or a tag.")
    return Section(field, before, after)


def _label_values(labels: Any, kind: _Part) -> dict[str, float]:
    """Return what each label is worth. Grades are sorted from the lowest to the highest, as in `Grade.probs`."""
    if not isinstance(labels, Mapping) or not all(isinstance(value, str) for value in labels.values()):
        raise InputError(f"`labels` of `{kind}` must map each label to a number.")
    values = {label: float(value) for label, value in labels.items()}
    are_probabilities = all(0 <= value <= 1 for value in values.values()) and {0, 1} <= set(values.values())
    if kind == "checking":
        if not are_probabilities:
            raise InputError("`labels` of `checking` must go from 1, where the criterion is met, to 0.")
        return {label: LOWEST_GRADE + value * (HIGHEST_GRADE - LOWEST_GRADE) for label, value in values.items()}
    if kind == "comparing":
        if not are_probabilities:
            raise InputError("`labels` of `comparing` must go from 1, where the first answer is better, to 0.")
        return values
    in_order = sorted(values.values())
    is_on_scale = all(LOWEST_GRADE <= value <= HIGHEST_GRADE for value in in_order)
    if not is_on_scale or in_order.count(LOWEST_GRADE) != 1 or HIGHEST_GRADE not in in_order:
        raise InputError("`labels` of `grading` must go from one label worth 1, the worst, to 5.")
    return dict(sorted(values.items(), key=lambda item: item[1]))


def _rubric_wording(text: str, has_scores: bool) -> str:
    """Return the text as a format string, with all braces escaped but those of the rubric's own placeholders."""
    if "{criteria}" not in text:
        raise InputError("a rubric's wording must have {criteria}.")
    wording = text.replace("{", "{{").replace("}", "}}").replace("{{criteria}}", "{criteria}")
    for i, grade in enumerate(GRADES if has_scores else ()):
        wording = wording.replace(f"{{{{score{grade}}}}}", f"{{scores[{i}]}}")
    return wording


def _markers(section: Section) -> list[str]:
    """Return the lines that open and close a row's text in this section."""
    if section.field == "nothing":
        return []
    lines = [line.strip() for line in f"{section.before}\n{section.after}".splitlines()]
    return [line for line in lines if len(line) > 1]


def _heading_pattern(marker: str) -> str:
    """Return a pattern for a heading. If it starts with a word, as honest prose may, it must start a line to match."""
    pattern = f"(?i:{_with_backslashes(marker)})"
    return f"(?m:^){pattern}" if marker[0].isalnum() else pattern


def _with_backslashes(marker: str) -> str:
    """Return a pattern that matches the marker, however often it has been escaped."""
    escaped_places = {i for i, character in enumerate(marker) if character in ESCAPED_CHARACTERS} or {len(marker) - 1}
    characters = [re.escape(character) for character in marker]
    for place in escaped_places - {0}:
        characters[place] = rf"\\*+{characters[place]}"
    return "".join(characters)


def _verdict_pattern(format_: Format) -> str:
    cue = _with_backslashes(format_.cue.strip())
    return rf"\**(?i:{cue})[\s*]*+{_any_label(format_)}{_AFTER_VERDICT}"


def _any_label(format_: Format) -> str:
    return rf"(?:{'|'.join(map(re.escape, format_.labels))})(?!\w)"


# These come last, since reading plain.yaml needs the functions above.
PLAIN = _read_layout(Path(__file__).with_name("plain.yaml"))
LAYOUTS = {"published": PUBLISHED, "response-last": RESPONSE_LAST, "prometheus-1": PROMETHEUS_1, "plain": PLAIN}
