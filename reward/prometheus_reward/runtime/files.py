"""Writing a file so that it is either whole or absent, however the process ends."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic_write(path: Path, draft_folder: Path | None = None) -> Iterator[Path]:
    """Yield the path of a draft to write to, which replaces `path` if the block ends without an error."""
    draft = (draft_folder or path.parent) / f"{path.name}.partial"
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())  # Otherwise a power cut could leave an empty file under the final name.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(content, indent=1, ensure_ascii=False, default=_as_json), encoding="utf-8")


def _as_json(value: object) -> object:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)
