"""Loading a judge's model or checking its servers, once in each process."""

import asyncio
import logging
import os
import weakref
from dataclasses import replace

from prometheus_reward.backends import (
    Backend,
    JudgeOptions,
    LayoutUnknown,
    Settings,
    check_layout_is_known,
    given_settings,
    open_backend,
    source_of,
)
from prometheus_reward.errors import InputError
from prometheus_reward.judging.connected_judge import ConnectedJudge
from prometheus_reward.runtime import SHARED_BYTES, Store, loop

logger = logging.getLogger(__name__)

# Connections are kept outside the options, so that those can be pickled. A forked child needs its own, so each is
# stored under its process id.
_connections: weakref.WeakKeyDictionary[JudgeOptions, dict[int, asyncio.Task[ConnectedJudge]]]
_connections = weakref.WeakKeyDictionary()


def connect(options: JudgeOptions, job: Store | None = None) -> ConnectedJudge:
    """Return the judge once it is ready. With `job`, it shares the loaded model and also saves its work there."""
    if job and job.is_from_earlier_release:
        options = with_layout_assumed(options)
    judge = loop.run(connected(options))
    if job is None:
        return judge
    return loop.run(_on_backend(options, judge.backend, job))


def with_layout_assumed[Options: JudgeOptions](options: Options) -> Options:
    """Return the options for resuming work of release 0.2.0 or earlier, which assumed a Prometheus when in doubt."""
    source = source_of(options)
    try:
        if source.urls:
            connect(options)
        elif options.layout is None:
            check_layout_is_known(source)
    except LayoutUnknown as error:
        logger.warning("This work began with the layout %s, and keeps it.", error.layout_of_prometheus)
        return replace(options, layout=error.layout_of_prometheus)
    return options


async def connected(options: JudgeOptions) -> ConnectedJudge:
    """Return the judge once it is ready, for code on the background loop. After a failure, the next call retries."""
    by_process = _connections.setdefault(options, {})
    process = os.getpid()
    if process not in by_process:
        by_process[process] = asyncio.create_task(_open(options))
    try:
        return await asyncio.shield(by_process[process])  # One cancelled caller mustn't cancel it for the others.
    except Exception:
        by_process.pop(process, None)
        raise


async def _open(options: JudgeOptions) -> ConnectedJudge:
    return await _on_backend(options, await open_backend(options), job=None)


async def _on_backend(options: JudgeOptions, backend: Backend, job: Store | None) -> ConnectedJudge:
    shared = None if options.cache_path is None else Store(options.cache_path, SHARED_BYTES)
    return ConnectedJudge(await backend.with_stores(job, shared), _settings(options, backend))


def _settings(options: JudgeOptions, backend: Backend) -> Settings:
    """Return the settings in force: the user's, else those stored with the model, else the defaults."""
    chosen = backend.stored_settings() | given_settings(options)
    defaults = backend.default_settings(layout_if_unknown=chosen.get("layout"))
    settings = replace(defaults, **chosen)
    if "max_length" not in chosen and backend.context < Settings.max_length:
        logger.warning("The judge's context is only %d tokens, so max_length is lowered to that.", backend.context)
        return replace(settings, max_length=backend.context)
    if settings.max_length > backend.context:
        raise InputError(
            f"max_length is {settings.max_length}, but {backend.model} runs with a context of {backend.context} "
            "tokens. Lower max_length, or serve the judge with a longer context."
        )
    return settings
