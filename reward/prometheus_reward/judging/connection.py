"""Loading a judge's model or checking its servers, once in each process."""

import asyncio
import logging
import os
import weakref
from dataclasses import replace

from prometheus_reward.engines import Engine, Scheduler, Source, Tokenizer, open_cache
from prometheus_reward.errors import InputError
from prometheus_reward.judging.connected_judge import ConnectedJudge
from prometheus_reward.judging.lineage import possible_layouts
from prometheus_reward.judging.options import JudgeOptions, given_settings, source_of
from prometheus_reward.judging.settings import LayoutUnknown, Settings, default_settings, model_defaults
from prometheus_reward.runtime import SHARED_BYTES, Store, loop

logger = logging.getLogger(__name__)

# Kept outside the options, so that those can be pickled. By process id, since a forked child needs its own.
_connections: weakref.WeakKeyDictionary[JudgeOptions, dict[int, asyncio.Task[ConnectedJudge]]]
_connections = weakref.WeakKeyDictionary()


def connect(options: JudgeOptions, job: Store | None = None) -> ConnectedJudge:
    """Wait until the judge is ready. With `job`, the result shares the engine but keeps its work in that store too."""
    if job and job.is_from_earlier_release:
        options = with_layout_assumed(options)
    judge = loop.run(connected(options))
    if job is None:
        return judge
    return loop.run(_on_engine(options, judge.engine, job))


def with_layout_assumed[Options: JudgeOptions](options: Options) -> Options:
    """For work that began under release 0.2.0 or earlier, which took any model that could be a Prometheus for one."""
    source = source_of(options)
    try:
        if source.urls:
            connect(options)
        elif options.layout is None:
            _check_layout_is_known(source)
    except LayoutUnknown as error:
        logger.warning("This work began with the layout %s, and keeps it.", error.layout_of_prometheus)
        return replace(options, layout=error.layout_of_prometheus)
    return options


async def connected(options: JudgeOptions) -> ConnectedJudge:
    """The same, for code on the background loop. After a failure, the next call tries again."""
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
    source = source_of(options)
    if not source.urls and options.layout is None:  # Before the weights, which take minutes to load.
        await asyncio.to_thread(_check_layout_is_known, source)
    return await _on_engine(options, await source.connect(), job=None)


def _check_layout_is_known(source: Source) -> None:
    assert source.model is not None
    if len(possible_layouts(source.model)) > 1:
        default_settings(source.model, Tokenizer(source.tokenizer or source.model, source.chat_template))


async def _on_engine(options: JudgeOptions, engine: Engine, job: Store | None) -> ConnectedJudge:
    shared = None if options.cache_path is None else Store(options.cache_path, SHARED_BYTES)
    scheduler = Scheduler(engine, options.seed, await open_cache(engine, job, shared))
    return ConnectedJudge(engine, scheduler, _settings(options, engine))


def _settings(options: JudgeOptions, engine: Engine) -> Settings:
    chosen = model_defaults(engine.tokenizer.source) | given_settings(options)
    defaults = default_settings(engine.model, engine.tokenizer, engine.context, chosen.get("layout"))
    settings = replace(defaults, **chosen)
    if "max_length" not in chosen and engine.context < Settings.max_length:
        logger.warning("The judge's context is only %d tokens, which is now the length budget.", engine.context)
        return replace(settings, max_length=engine.context)
    if settings.max_length > engine.context:
        raise InputError(
            f"max_length is {settings.max_length}, but {engine.model} runs with a context of {engine.context} "
            "tokens. Lower max_length, or serve the judge with a longer context."
        )
    return settings
