"""A Ray of our own on this machine, which talks to nothing else."""

import contextlib
import functools
import logging
import os
import subprocess
from collections.abc import Iterator
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.node import Node

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_enable_worker_prestart": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Its processes are a group of their own, which ends with this process however that ends.

    So a signal to the controller's group leaves it a learner to save.
    """
    keep = ["/bin/sh", "-c", "read _; kill -9 0"]  # reads until this process closes the pipe
    with subprocess.Popen(keep, stdin=subprocess.PIPE, process_group=0) as keeper:
        in_group = functools.partial(services.ConsolePopen, process_group=keeper.pid)
        try:
            with on_loopback(), mock.patch.object(services, "ConsolePopen", in_group):
                cpus, level = _usable_cores(), logging.ERROR
                ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=level)
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that are started meanwhile listen on loopback, and have no API server.

    That server asks for cloud metadata even with the dashboard and usage reports off, and no option
    of Ray's leaves it out. The autoscaler's monitor has nothing to do on one machine.
    """
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
    ):
        yield


def _usable_cores() -> int:
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    found = ray._private.utils.get_num_cpus(override_docker_cpu_warning=True)
    return max(int(min(len(allowed), found) if allowed else found), 1)
