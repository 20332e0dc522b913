"""Running vLLM as a child process that never outlives this one."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

from prometheus_reward.engines import Source
from prometheus_reward.engines.vllm.launch import Launch
from prometheus_reward.errors import InputError, JudgeError

logger = logging.getLogger(__name__)
_GRACE_SECONDS = 20
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# This program waits for its input to close, which happens even after kill -9. Then it ends vLLM's process group.
_REAPER = f"""
import contextlib, os, signal, sys, time
sys.stdin.read()
group = int(sys.argv[1])
with contextlib.suppress(ProcessLookupError):
    os.killpg(group, signal.SIGTERM)
    for _ in range({_GRACE_SECONDS} * 10):
        time.sleep(0.1)
        os.killpg(group, 0)
    os.killpg(group, signal.SIGKILL)
"""


def serve(launch: Launch, host: str, port: int) -> None:
    """Run vLLM until it ends or a signal tells us to stop."""
    program = _find_program(launch.argv[0])
    _check_free(host, port)
    _exit_on_stop_signals()
    vllm = subprocess.Popen(
        [program, *launch.argv[1:]], env=_environment(launch), stdin=subprocess.DEVNULL, start_new_session=True
    )
    reaper = subprocess.Popen(
        [sys.executable, "-c", _REAPER, str(vllm.pid)], stdin=subprocess.PIPE, start_new_session=True
    )
    try:
        _announce_when_ready(vllm, host, port)
        raise JudgeError(f"vLLM ended with status {vllm.wait()}. Its log above gives the cause.")
    finally:
        assert reaper.stdin is not None
        reaper.stdin.close()  # This makes the reaper end vLLM.
        vllm.wait()
        reaper.wait()


def _find_program(name: str) -> str:
    """Look beside this Python first, since its environment may not be activated, and then on the PATH."""
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        raise InputError(f"Can't find {name}. Install the `vllm` extra, or name the command with --vllm.")
    return program


def _environment(launch: Launch) -> dict[str, str]:
    environment = {**os.environ, **launch.variables}
    environment.pop("VLLM_API_KEY", None)  # Another server's key would lock our clients out.
    if key := environment.pop(Source.key_variable, "").strip():
        environment["VLLM_API_KEY"] = key
    return environment


def _exit_on_stop_signals() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        # An ignored signal stays ignored, for nohup. SIGINT is the exception: shells ignore it in background jobs.
        if stop == signal.SIGINT or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda *_: sys.exit(0))


def _check_free(host: str, port: int) -> None:
    """Raise if the port is in use. vLLM would share it, and requests would then go to either model."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(
            f"Can't listen on {host} port {port}: {error.strerror}. Choose another --port or --host."
        ) from error


def _announce_when_ready(vllm: subprocess.Popen[bytes], host: str, port: int) -> None:
    local = httpx.URL(scheme="http", host=_LOOPBACK_FOR_WILDCARD.get(host, host), port=port)
    with httpx.Client(base_url=local, trust_env=False) as client:
        while vllm.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    logger.info("The judge is ready at %s", local.copy_with(host=host))
                    return
            time.sleep(0.5)
