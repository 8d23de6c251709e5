"""A real Ray cluster on loopback, whose nodes can be killed at chosen points of their work."""

import contextlib
import os
import secrets
import signal
import tempfile
import time
from pathlib import Path
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from forelens.workers import ray_pool
from forelens.workers.ray_pool import RayPool, on_loopback

# Ray reads the token once in a process.
_TOKEN = secrets.token_hex()
_QUIET = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}


@contextlib.contextmanager
def private_ray():
    """Ray's files and token are the test's own. Socket paths must be short, so not pytest's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_memory_monitor_refresh_ms": "0",
            # A dead node refuses at once, while a busy one still has its long timeout.
            "RAY_health_check_period_ms": "200",
            "RAY_enable_worker_prestart": "0",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        with mock.patch.dict(os.environ, settings):
            yield


class Nodes:
    def __init__(self):
        self._cluster = Cluster()
        self.add()
        self.address = self._cluster.address

    def add(self, **resources):
        with on_loopback():
            return self._cluster.add_node(resources={"TPU": 0}, **_QUIET, **resources)

    def shrink(self):
        """Leave the head alone, once it knows that the others are gone."""
        for node in list(self._cluster.worker_nodes):
            self._cluster.remove_node(node)
        while len(self._cluster.global_state._live_node_ids()) > 1:
            time.sleep(0.1)

    def close(self):
        self._cluster.shutdown()


def wait_for_all(pool, plain_map=RayPool.map):
    """Return once every worker has loaded: each takes a shard, and holds it until all have one."""
    with tempfile.TemporaryDirectory() as folder:
        size = pool.size

        def meet(worker, number):
            Path(folder, str(number)).touch()
            while len(list(Path(folder).iterdir())) < size:
                time.sleep(0.05)
            yield number

        assert len(list(plain_map(pool, meet, range(size)))) == size


def fatal_on(node, work):
    """`work`, which kills `node` after yielding all of a shard there, but before it has ended."""
    node_id, raylet = node.node_id, node.all_processes["raylet"][0].process.pid

    def doomed(worker, shard):
        here = ray.get_runtime_context().get_node_id() == node_id
        if here:
            ray_pool.BATCH_SECONDS = 0
        yield from work(worker, shard)
        if here:
            os.kill(raylet, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    return doomed


@contextlib.contextmanager
def losing(*nodes):
    """Each stage that has a shard for every worker loses the next of these nodes."""
    waiting, plain_map = list(nodes), RayPool.map

    def losing_map(pool, work, shards):
        shards = list(shards)
        if waiting and len(shards) >= pool.size:
            wait_for_all(pool)
            work = fatal_on(waiting.pop(0), work)
        return plain_map(pool, work, shards)

    with mock.patch.object(RayPool, "map", losing_map):
        yield
