"""A model's files, in a folder or in a hub repository."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.runtime import digest_of_files


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Turn the libraries' errors about a model that can't be loaded into one message."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise cannot_load(model, error) from error


def cannot_load(model: str, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(f"Can't load {model}. Give a model's folder or its hub name. ({cause})")


def model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """Return the local path of one of a model's files, downloading it if need be, or None if there is no such file."""
    if os.path.isdir(model):  # noqa: PTH112 (`Path("")` is the current folder.)
        path = Path(model, name)
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download

    with loading(model):
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise InputError(f"Can't load {model}, which is gated. Ask for access, and run `hf auth login`.") from error


def snapshot_folder(model: str, revision: str | None) -> Path:
    """Return the folder in which the hub's cache keeps the downloaded files of this revision."""
    config = model_file(model, "config.json", revision) or model_file(model, "adapter_config.json", revision)
    if config is None:
        raise InputError(f"{model} has no config.json. Give a model's folder or its hub name.")
    return config.parent


def fingerprint(model: str, revision: str | None = None) -> str:
    """Return a name that changes whenever the weights do: a hub model's commit, or a digest of a folder's files."""
    folder = Path(model)
    if not folder.is_dir():
        return snapshot_folder(model, revision).name  # The hub's cache names each snapshot after its commit.
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix in (".safetensors", ".bin", ".pt") or path.name.endswith("config.json")
    ]
    base = base_of(model)
    return digest_of_files(files, suffix=fingerprint(base, base_revision(model)).encode() if base else b"").hex()


def base_of(model: str) -> str | None:
    """Return the base model of a LoRA adapter, or None if the model isn't an adapter."""
    return _adapter_config(model).get("base_model_name_or_path")


def base_revision(model: str) -> str | None:
    """Return the revision of the base model that a LoRA adapter was trained on, if it names one."""
    return _adapter_config(model).get("revision")


def _adapter_config(model: str) -> dict[str, Any]:
    config = model_file(model, "adapter_config.json")
    return {} if config is None else json.loads(config.read_bytes())
