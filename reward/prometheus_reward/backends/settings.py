"""The settings that decide a judgment, and a model's own defaults for them."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from prometheus_reward.backends.lineage import possible_layouts
from prometheus_reward.engines import Source, Tokenizer, hub
from prometheus_reward.errors import InputError, SettingNeeded
from prometheus_reward.prompts import is_layout_file, load_layout
from prometheus_reward.runtime import write_json

FORMAT_VERSION = 1
_MAX_FEEDBACKS = 64
# This caps the default `max_length` of a judge that isn't a Prometheus, since a server needs memory for it.
MAX_DEFAULT_LENGTH = 32768


@dataclass(frozen=True)
class Settings:
    """The judge's settings with every default filled in. `JudgeOptions` describes each of them."""

    feedbacks: int = 3
    layout: str = "published"
    max_length: int = 4096  # Prometheus 2 was trained at this length.
    max_feedback_tokens: int = 1024
    discount_appeals: bool = True

    def __post_init__(self) -> None:
        if type(self.feedbacks) is not int or not 0 <= self.feedbacks <= _MAX_FEEDBACKS:
            raise InputError(f"`feedbacks` must be a whole number from 0 to {_MAX_FEEDBACKS}, not {self.feedbacks!r}.")
        load_layout(self.layout)
        if type(self.discount_appeals) is not bool:
            raise InputError(f"`discount_appeals` must be true or false, not {self.discount_appeals!r}.")
        for name in ("max_length", "max_feedback_tokens"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise InputError(f"`{name}` must be a positive whole number, not {value!r}.")


class LayoutUnknown(SettingNeeded):
    def __init__(self, model: str, layout_of_prometheus: str) -> None:
        super().__init__(model, layout_of_prometheus)
        self.model, self.layout_of_prometheus = model, layout_of_prometheus

    def __str__(self) -> str:
        return (
            f"{self.model} may or may not be a Prometheus: its files can't tell. Set `layout` (--layout) to "
            f"{self.layout_of_prometheus} if it is one, and to plain if not. To settle it for good, put that in a "
            f'judge.json in its folder, as {{"layout": "{self.layout_of_prometheus}"}}.'
        )


def default_settings(
    model: str, tokenizer: Tokenizer | None = None, context: int | None = None, layout_if_unknown: str | None = None
) -> Settings:
    """Return the model's settings when no option is given: its `judge.json`, and otherwise what suits its lineage.

    Give `tokenizer` and `context` for a model that is running. Otherwise its own files are read. Raise `LayoutUnknown`
    if it may or may not be a Prometheus, unless `layout_if_unknown` is given.
    """
    stored = model_defaults(model if tokenizer is None else tokenizer.source)
    layouts = possible_layouts(model, tokenizer)
    layout = layouts[0] if len(layouts) == 1 else stored.get("layout", layout_if_unknown)
    if layout is None:
        raise LayoutUnknown(model, layouts[0])
    if layouts == ["plain"] or layout == "plain" or is_layout_file(layout):
        context = context or _context_in_config(model) or Settings.max_length
        return replace(Settings(layout=layout, max_length=min(context, MAX_DEFAULT_LENGTH)), **stored)
    return replace(Settings(layout=layout), **stored)


def check_layout_is_known(source: Source) -> None:
    """Raise `LayoutUnknown` for a model in this process before its weights load, which takes minutes."""
    assert source.model is not None
    if len(possible_layouts(source.model)) > 1:
        default_settings(source.model, Tokenizer(source.tokenizer or source.model, source.chat_template))


def model_defaults(model: str) -> dict[str, Any]:
    """Return the settings in the model's `judge.json`, if it has one. Other keys there are ignored as notes."""
    path = hub.model_file(model, "judge.json")
    if path is None:
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise InputError("it must hold a JSON object.")
        if stored.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError("a newer prometheus-reward wrote it. Upgrade.")
        defaults = {field.name: stored[field.name] for field in fields(Settings) if field.name in stored}
        if is_layout_file(defaults.get("layout")):
            defaults["layout"] = _own_layout_file(model, defaults["layout"])
        Settings(**defaults)  # Checks the values.
    except ValueError as error:
        raise InputError(f"Can't use {path}: {error}") from error
    return defaults


def write_defaults(folder: Path, settings: Settings, **notes: Any) -> None:
    stored = {"version": FORMAT_VERSION, **vars(settings), **notes}
    if is_layout_file(settings.layout):  # The file is copied, so that it travels with the model.
        stored["layout"] = "layout.yaml"
        (folder / "layout.yaml").write_bytes(Path(settings.layout).expanduser().read_bytes())
    write_json(folder / "judge.json", stored)


def _context_in_config(model: str) -> int | None:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except ValueError:  # vLLM can serve architectures that this transformers doesn't know.
        return None
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _own_layout_file(model: str, name: str) -> str:
    """Return the path of a layout file beside `judge.json`. A hub model mustn't make us read any other local file."""
    path = hub.model_file(model, name) if Path(name).name == name else None
    if path is None:
        raise InputError(f"its layout {name!r} must be a file in the model's own folder.")
    return str(path)
