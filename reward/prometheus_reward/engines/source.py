"""Where a model runs, and connecting to it."""

import asyncio
import importlib.util
from dataclasses import dataclass
from urllib.parse import urlsplit

from prometheus_reward.engines.interface import Engine
from prometheus_reward.errors import InputError


@dataclass(frozen=True)
class Source:
    """Where a model runs and how to reach it. It holds no key, so it is safe to log and to pickle."""

    model: str | None
    urls: tuple[str, ...] = ()
    tokenizer: str | None = None
    chat_template: str | None = None
    device: str | None = None
    dtype: str | None = None
    timeout: float = 300
    deadline: float = 600
    key_variable: str = "PROMETHEUS_REWARD_API_KEY"

    def __post_init__(self) -> None:
        object.__setattr__(self, "urls", tuple(dict.fromkeys(map(_base_url, self.urls))))
        if self.timeout <= 0 or self.deadline < 0:
            raise InputError("`timeout` must be positive, and `deadline` not negative.")

    async def connect(self) -> Engine:
        if self.urls:
            from prometheus_reward.engines.vllm import VLLMEngine

            return await VLLMEngine.connect(self)
        if importlib.util.find_spec("torch") is None:
            raise InputError("Running a model in this process needs torch. Install the `local` extra, or pass a url.")
        from prometheus_reward.engines.local import LocalEngine

        return await asyncio.to_thread(LocalEngine.load, self)


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        valid = False
    if "@" in url or "?" in url:
        raise InputError("Keep credentials out of the URL, where they would be logged. Set the key in the environment.")
    if not valid:
        raise InputError(f"{url!r} isn't a server's address. Write it as http://host:8000.")
    return parts.geturl().rstrip("/").removesuffix("/v1")
