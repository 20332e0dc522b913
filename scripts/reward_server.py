"""`prometheus-reward serve-rewards` as a process of its own, for tests and benchmarks."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reward_server(*flags: object) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Its address and its process, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "prometheus_reward.cli", "serve-rewards", "--port", str(port), *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            said = ""
            while "Rewards are ready" not in said:
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"serve-rewards didn't start:\n{said}")
                said += line
            yield f"127.0.0.1:{port}", process
        finally:
            process.kill()
