"""Runs in verl's environment: a Ray job whose driver, like verl's trainer, drops a sample whose reward raises."""

import sys
import time
from unittest import mock

import ray


@ray.remote
class RewardWorker:
    async def score(self, url):
        from prometheus_reward.integrations.verl import compute_score

        return await compute_score("any", "An answer", "", {"prompt": "A question"}, url=url, deadline=1)


# Even without its pages, the dashboard's process has a module that asks which cloud it runs in.
with mock.patch("ray._private.node.Node.start_api_server"):
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
worker = RewardWorker.remote()  # As in verl, it outlives the sample.
try:
    ray.get(worker.score.remote(sys.argv[1]))
except ray.exceptions.RayTaskError:
    print("Dropped a sample", flush=True)
time.sleep(60)
print("Trained on")
