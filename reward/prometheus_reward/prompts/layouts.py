"""The layouts that an option can name."""

from pathlib import Path

from prometheus_reward.errors import InputError
from prometheus_reward.prompts.layout import Layout
from prometheus_reward.prompts.layout_file import SUFFIXES, read_layout
from prometheus_reward.prompts.prometheus import PROMETHEUS_1, PUBLISHED, RESPONSE_LAST

PLAIN = read_layout(Path(__file__).with_name("plain.yaml"))
LAYOUTS = {"published": PUBLISHED, "response-last": RESPONSE_LAST, "prometheus-1": PROMETHEUS_1, "plain": PLAIN}


def is_layout_file(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(SUFFIXES)


def load_layout(name: str) -> Layout:
    """From a built-in name or a file."""
    if is_layout_file(name):
        return read_layout(Path(name), PLAIN.comparing)
    if name not in list(LAYOUTS):
        raise InputError(f"`layout` must be {', '.join(LAYOUTS)}, or a .yaml or .json file, not {name!r}.")
    return LAYOUTS[name]
