"""Running a script on two CPU ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from torch.distributed import TCPStore

RUN_WORKER = Path(__file__).with_name("run_worker.py")


def rendezvous_store():
    """Served from here, as by torchrun. A port left free for rank 0 could be taken while that imports torch."""
    listener = socket.create_server(("127.0.0.1", 0))
    return TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())


def on_two_ranks(*words):
    """Both ranks' exit statuses. The words are Python's arguments, of which the first may be a worker's `Path`."""
    if isinstance(words[0], Path):
        words = (RUN_WORKER, *words)
    store = rendezvous_store()
    shared = {"MASTER_ADDR": store.host, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, *map(str, words)]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        return [rank.wait(300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
