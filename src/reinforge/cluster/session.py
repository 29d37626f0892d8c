"""The connection to Ray, and the workers that a run has there."""

import contextlib
import ipaddress
import itertools
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from reinforge.cluster.actor import HEARTBEAT_GROUP, Actor
from reinforge.cluster.layout import Layout, Node, Role, pool_layout, shortfall
from reinforge.cluster.worker import Call, Worker, WorkerTimeout, results, stop
from reinforge.config.settings import ClusterSettings
from reinforge.core.errors import UserError

Factory = Callable[[], Any]  # runs in the worker, and may be async
T = TypeVar("T")
LOCAL_RAY = "2.61"  # whose internals cluster/local.py relies on
_ACTOR: Any = ray.remote(concurrency_groups={HEARTBEAT_GROUP: 1})(Actor)  # type: ignore[call-overload]
log = logging.getLogger("reinforge")


class Cluster:
    """Starts workers. All that are left are stopped when the connection ends."""

    def __init__(self, settings: ClusterSettings, is_restart: bool = False) -> None:
        self.settings, self.is_restart = settings, is_restart
        self.layout = pool_layout(settings, self.nodes)
        self.preparations: list[Factory] = []  # run in each worker, before its factory is unpickled
        self._workers: dict[tuple[Role, int], Worker] = {}
        # Holds the learners' GPUs, with a bundle for each sampler that shares them.
        self._group: Any = None

    @property
    def nodes(self) -> list[Node]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def workers(self, role: Role) -> list[Worker]:
        return [worker for (kind, _), worker in sorted(self._workers.items()) if kind == role]

    def refuse_shortfall(self, layout: Layout) -> None:
        """A cluster that was joined may yet grow, so there a worker gets `timeout` to find room."""
        if not self.settings.address and (cause := shortfall(layout, self.nodes)):
            raise UserError(f"{cause} Ask for less, or join a larger one with cluster.address.")

    def arrange(self, layout: Layout) -> None:
        """Say what the learners and samplers are to have, in place of any that are running."""
        self.refuse_shortfall(layout)
        self.stop("learner", "sampler")
        self.layout = layout
        log.info("Cluster: %s.", layout)
        if cause := shortfall(layout, self.nodes):
            log.warning("%s More nodes may join within cluster.timeout.", cause)
        if bundles := layout.bundles():
            self._group = ray.util.placement_group(bundles, strategy="PACK")

    def on_a_gpu(self, work: Callable[[], T]) -> T:
        """Run a function once, in a process that has a GPU."""
        wanted, seconds = self.settings.gpus or 1, self.settings.timeout
        cause = f"The run needs {wanted} GPU, and the cluster has none"
        if not self.settings.address and not any(node.get("GPU") for node in self.nodes):
            raise UserError(f"{cause}. Ask for none, or join another with cluster.address.")
        ref = ray.remote(num_cpus=0, num_gpus=0.01, max_calls=1)(lambda: work()).remote()
        if not ray.wait([ref], timeout=seconds)[0]:
            ray.cancel(ref)
            raise UserError(f"{cause} free after {seconds:g} s (cluster.timeout).")
        return ray.get(ref)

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
        return worker

    def stop(self, *roles: Role) -> None:
        stop([self._workers.pop(key) for key in list(self._workers) if key[0] in roles])
        if "learner" in roles and self._group:
            ray.util.remove_placement_group(self._group)
            self._group = None

    def _create(self, role: Role, index: int) -> Worker:
        if earlier := self._workers.get((role, index)):
            earlier.kill()
        reserved = self.layout.reserved(role)
        options = {"num_cpus": reserved.pop("CPU", 0), "num_gpus": reserved.pop("GPU", 0)}
        threads = os.environ.get("OMP_NUM_THREADS") or self.layout.shares[role].threads
        environment = {"OMP_NUM_THREADS": str(threads)}
        strategy: Any = "DEFAULT"
        if (bundle := self.layout.bundle_of(role, index)) is not None:
            strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        if bundle is not None and role == "sampler":
            sharing = self.workers("learner")
            sharing = [w for w in sharing if self.layout.bundle_of("learner", w.index) == bundle]
            gpus = sorted({gpu for w in sharing if w.place for gpu in w.place.gpus})
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        actor = _ACTOR.options(
            **options, resources=reserved, scheduling_strategy=strategy, max_concurrency=100_000
        ).remote(environment, str(Path.cwd()))
        self._workers[role, index] = worker = Worker(role, index, actor)
        return worker

    @contextlib.contextmanager
    def _explaining_delay(self, role: Role) -> Iterator[None]:
        try:
            yield
        except WorkerTimeout:
            cause = shortfall(self.layout, self.nodes) or "Other jobs may hold what it needs."
            raise UserError(
                f"The cluster had no room for a {role.replace('_', ' ')} within "
                f"{self.settings.timeout:g} s (cluster.timeout). {cause}"
            ) from None


@contextlib.contextmanager
def connect(settings: ClusterSettings, is_restart: bool = False) -> Iterator[Cluster]:
    """Join `cluster.address`, or the Ray that this process is in already, or else start one."""
    # Only the first of several workers' errors is read, and Ray would print the others.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            with _keeping_handlers():
                address, seconds = settings.address, settings.timeout
                stack.enter_context(_joined(address, seconds) if address else _local().running())
        cluster = Cluster(settings, is_restart)
        stack.callback(cluster.stop, "learner", "sampler", "reward_worker", "env_worker")
        yield cluster


@contextlib.contextmanager
def _joined(address: str, seconds: float) -> Iterator[None]:
    # Ray would put this machine's outward address in place of a loopback one.
    is_here = _is_loopback(address.rpartition(":")[0].strip("[]"))
    try:
        try:
            if address != "auto":
                _await_listener(address, seconds)
            with _local().on_loopback() if is_here else contextlib.nullcontext():
                ray.init(address, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot join Ray at cluster.address = {address}: {error}. Start its head, and "
                "run this on one of its nodes."
            ) from None
        yield
    finally:
        ray.shutdown()


def _local() -> ModuleType:
    """`cluster.local`, which uses Ray's private names. Joining other machines needs none."""
    if ray.__version__.split(".")[:2] != LOCAL_RAY.split("."):
        raise UserError(
            f"Keeping a cluster on this machine's loopback needs Ray {LOCAL_RAY}, and this is "
            f"{ray.__version__}. Run pip install 'ray=={LOCAL_RAY}.*', or join a cluster by its "
            "network address with cluster.address."
        )
    from reinforge.cluster import local

    return local


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _await_listener(address: str, seconds: float) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + seconds
    for attempt in itertools.count():
        try:
            return socket.create_connection((host.strip("[]"), int(port)), min(seconds, 5)).close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise OSError(f"no answer within {seconds:g} s ({error})") from None
            if not attempt:
                log.info("Waiting up to %g s for Ray at %s.", seconds, address)
            time.sleep(0.5)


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
