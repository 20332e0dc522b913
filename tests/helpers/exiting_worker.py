"""What each rank runs in test_exiting.py: exiting_worker.py ENDING. It also stands in for a command's module."""

import atexit
import sys
import threading
import time

import torch
import torch.distributed as dist

from prometheus_reward import InputError

freeing = threading.Event()


class SlowToFree(torch.Tensor):
    def __del__(self):
        """Keeps asking for the GIL, which turns a rare race into a certainty."""
        freeing.set()
        while True:
            time.sleep(0.001)


def leave_a_gloo_thread_freeing_a_tensor():
    """On rank 0. Rank 1 joins the collective only once that thread holds the last reference."""
    if dist.get_rank() == 0:
        dist.all_reduce(torch.zeros(1).as_subclass(SlowToFree), async_op=True)
        dist.send(torch.zeros(1), 1)
        freeing.wait()
    else:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(torch.zeros(1))


def main(command, argv):
    [ending] = argv
    sys.stdout.reconfigure(write_through=False)  # Even under PYTHONUNBUFFERED.
    atexit.register(print, "An exit handler ran.")
    dist.init_process_group("gloo")
    leave_a_gloo_thread_freeing_a_tensor()
    if ending == "refused":
        raise InputError("Both ranks refuse.")
    if ending == "interrupted":
        if dist.get_rank() == 0:
            raise KeyboardInterrupt
        dist.recv(torch.zeros(1), 0)  # Fails once rank 0 is gone.


if __name__ == "__main__":
    main(None, sys.argv[1:])
