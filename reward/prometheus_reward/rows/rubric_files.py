"""Reading a rubric file's JSON or YAML."""

import io
import json
from pathlib import Path
from typing import Any

import yaml

from prometheus_reward.errors import InputError


class _Loader(yaml.BaseLoader):
    """It keeps `No` and `1.50` as text, and refuses the slips that would silently drop or shorten a criterion."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key, value in node.value:
            place = f"{key.value!r:.60} in line {key.start_mark.line + 1}"
            if keys.count(key.value) > 1:
                raise InputError(f"{place} is given again. In a list, each item starts with a dash.")
            if node.flow_style and value.value == "" and not value.style:
                raise InputError(f"{place} has no value. Inside braces, put a sentence with commas in quotes.")
        return super().construct_mapping(node, deep)


def read_rubric_file(path: Path) -> Any:
    data = path.expanduser().read_bytes()
    if path.suffix.lower() == ".json":
        return json.loads(data)
    return yaml.load(io.BytesIO(data), _Loader)  # From a stream, its messages give the line in one sentence.
