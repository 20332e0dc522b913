"""A real vLLM server started by `prometheus-reward serve`, for tests and benchmarks.

PROMETHEUS_REWARD_VLLM names the `vllm` command, which may be a CPU build in another environment.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

import httpx
import psutil

COMMAND = os.environ.get("PROMETHEUS_REWARD_VLLM")
# Small enough for two servers on two cores. Beside other load, one thread decodes far faster than two.
_CPU_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    **({} if shutil.which("nvidia-smi") else {"VLLM_TARGET_DEVICE": "cpu"}),
}
_FLAGS = ["--dtype", "float32", "--enforce-eager", "--distributed-executor-backend", "uni"]


def variables_to_import_vllm() -> dict[str, str]:
    """For a process of this Python that needs vLLM as a library, as a trainer that samples with it does."""
    its_python = Path(shutil.which(COMMAND or "vllm") or "").with_name("python")
    ask_for_packages = [str(its_python), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    packages = subprocess.check_output(ask_for_packages, text=True).strip()
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), packages]))
    # Compiling would take minutes, and a library's caller can't always pass --enforce-eager.
    return _CPU_VARIABLES | {"PYTHONPATH": path, "TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


class RealVLLM:
    def __init__(self, model: str, key: str = "", *flags: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url, self._model, self._key, self._flags = f"http://127.0.0.1:{self.port}", model, key, flags
        self.log = Path(tempfile.gettempdir()) / f"vllm-{self.port}.log"

    def start(self) -> Self:
        serve = ["serve", "--judge", self._model, "--port", str(self.port), "--vllm", COMMAND or "vllm"]
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "prometheus_reward.cli", *serve, *_FLAGS, *self._flags],
                env=_CPU_VARIABLES | dict(os.environ) | {"PROMETHEUS_REWARD_API_KEY": self._key},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return self

    def wait(self) -> Self:
        while "The judge is ready" not in self.log.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"vLLM didn't start:\n{self.log.read_text()[-4000:]}")
            time.sleep(0.5)
        return self

    def crash(self) -> None:
        for child in self.process.children(recursive=True):
            child.kill()
        self.process.wait()

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait()

    def __enter__(self) -> Self:
        return self.start().wait()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def metric(self, name: str) -> float:
        text = httpx.get(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self._key}"}, trust_env=False).text
        return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", text, re.MULTILINE)))
