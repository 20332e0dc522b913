"""Ending a training run from one of its Ray workers."""

import logging
import os
import signal
import sys
import threading
import time

logger = logging.getLogger(__name__)

_SECONDS_FOR_LOGS = 3  # Ray forwards a worker's output to the driver's terminal with a delay.
_stopping = threading.Lock()


def stop_run(cause: Exception) -> None:
    """Send SIGTERM to the driver of this worker's own job, which ends the job. Outside a Ray worker it does nothing."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        return
    if not _stopping.acquire(blocking=False):  # Every waiting sample raises, and one signal is enough.
        return
    logger.error("Stopping the run, which can't get rewards: %s", cause)
    # Ray's public list of jobs needs its dashboard, which clusters often leave out.
    from ray._private import state

    job_id = ray.get_runtime_context().get_job_id()
    [job] = [each for each in state.jobs() if each["JobID"] == job_id]
    on_drivers_machine = {f"node:{job['DriverIPAddress']}": 0.001}
    ray.remote(num_cpus=0, resources=on_drivers_machine)(_terminate).remote(job["DriverPid"])


def _terminate(process_id: int) -> None:
    time.sleep(_SECONDS_FOR_LOGS)
    os.kill(process_id, signal.SIGTERM)
