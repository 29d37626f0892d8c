"""The connection to Ray, and the workers that a run has there."""

import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from reinforge.cluster import local
from reinforge.cluster.host import Host
from reinforge.cluster.layout import Layout, Node, Role, helpers_layout, shortfall
from reinforge.cluster.worker import Call, Late, Worker, results, stop
from reinforge.config.settings import ClusterSettings
from reinforge.core.errors import UserError

Factory = Callable[[], Any]  # runs in the worker, and may be async
log = logging.getLogger("reinforge")


class Cluster:
    """Starts workers. All that are left are stopped when the connection ends."""

    def __init__(self, settings: ClusterSettings) -> None:
        self.settings = settings
        self.layout = helpers_layout(settings, self.nodes)
        self.environment: dict[str, str] = {}  # variables for each worker started from now on
        self.preparations: list[Factory] = []  # run in each, before its factory is unpickled
        self.on_change: Callable[[], None] = lambda: None  # a worker has started or stopped
        self._workers: dict[tuple[Role, int], Worker] = {}

    @property
    def nodes(self) -> list[Node]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def workers(self, role: Role) -> list[Worker]:
        return [worker for (own, _), worker in sorted(self._workers.items()) if own == role]

    def arrange(self, layout: Layout) -> None:
        """Say what the learners and samplers are to have."""
        self.layout = layout

    def start(self, role: Role, factories: Sequence[Factory]) -> list[Worker]:
        """Start a worker for each factory, side by side, and wait until all are built."""
        workers = self.place(role, len(factories))
        results([self.build(*pair) for pair in zip(workers, factories, strict=True)])
        return workers

    def place(self, role: Role, count: int) -> list[Worker]:
        """Start empty workers, in place of any earlier ones. `build` fills them."""
        workers = [self._create(role, index) for index in range(count)]
        with self._explaining_delay(role):
            calls = [Call(worker, worker.actor.place.remote()) for worker in workers]
            places = results(calls, self.settings.timeout)
        for worker, place in zip(workers, places, strict=True):
            worker.place = place
        return workers

    def build(self, worker: Worker, factory: Factory) -> Call:
        steps = map(ray.cloudpickle.dumps, [*self.preparations, factory])
        return Call(worker, worker.actor.build.remote(*steps))

    async def replace(self, role: Role, index: int, factory: Factory) -> Worker:
        """Start one worker in place of any earlier one, while other coroutines go on."""
        worker = self._create(role, index)
        with self._explaining_delay(role):
            call = Call(worker, worker.actor.place.remote())
            worker.place = await call.result(self.settings.timeout)
        await self.build(worker, factory).result()
        self.on_change()
        return worker

    def stop(self, *roles: Role) -> None:
        stop([self._workers.pop(key) for key in list(self._workers) if key[0] in roles])

    def _create(self, role: Role, index: int) -> Worker:
        if earlier := self._workers.get((role, index)):
            earlier.kill()
        reserved = self.layout.reserved(role)
        options = {"num_cpus": reserved.pop("CPU", 0), "num_gpus": reserved.pop("GPU", 0)}
        actor = (
            ray.remote(Host)
            .options(**options, resources=reserved, max_concurrency=100_000)
            .remote(self.environment, str(Path.cwd()))
        )
        self._workers[role, index] = worker = Worker(role, index, actor)
        return worker

    @contextlib.contextmanager
    def _explaining_delay(self, role: Role) -> Iterator[None]:
        try:
            yield
        except Late:
            cause = shortfall(self.layout, self.nodes) or "Other jobs may hold what it needs."
            raise UserError(
                f"The cluster had no room for a {role.replace('_', ' ')} within "
                f"{self.settings.timeout:g} s (cluster.timeout). {cause}"
            ) from None


@contextlib.contextmanager
def connect(settings: ClusterSettings) -> Iterator[Cluster]:
    """Join `cluster.address`, or the Ray that this process is in already, or else start one."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown, wait_for_processes=True)
            with _keeping_handlers():
                _initialise(settings)
        cluster = Cluster(settings)
        stack.callback(cluster.stop, "learner", "sampler", "reward_worker", "env_worker")
        yield cluster


def _initialise(settings: ClusterSettings) -> None:
    if settings.address:
        ray.init(settings.address, logging_level=logging.ERROR)
        return
    with local.on_loopback():
        ray.init(
            "local", num_cpus=local.cores(), include_dashboard=False, logging_level=logging.ERROR
        )


@contextlib.contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Ray takes over SIGTERM, which is the run's signal to save and stop."""
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
