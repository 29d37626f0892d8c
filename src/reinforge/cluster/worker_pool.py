"""Workers of one role that are all alike. One that dies or falls silent is replaced.

They are watched from a thread of their own, since an update holds the run's event loop.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from reinforge.cluster.layout import Role
from reinforge.cluster.session import Cluster, Factory
from reinforge.cluster.worker import Call, Worker, WorkerLost, WorkerTimeout

T = TypeVar("T")
_BEAT = 1.0  # seconds between signs of life
log = logging.getLogger("reinforge")


@dataclass(eq=False)
class PooledWorker:
    worker: Worker
    load: int = 0
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerPool:
    """Its methods may be called from any thread."""

    def __init__(self, cluster: Cluster, role: Role, factory: Factory) -> None:
        self._cluster, self._role, self._factory = cluster, role, factory
        self._replicas: list[PooledWorker] = []
        self._failures: list[Exception] = []  # one for each that could not be replaced
        self._lock, self._changed = threading.Lock(), asyncio.Condition()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="reinforge-pool", daemon=True)

    def __enter__(self) -> Self:
        count = self._cluster.layout.shares[self._role].count
        workers = self._cluster.start(self._role, [self._factory] * count)
        self._replicas = [PooledWorker(worker) for worker in workers]
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._cluster.stop(self._role)

    def ready(self) -> Future[None]:
        """Done once a worker is alive. It fails when none is left and none can be started."""
        return self._submit(self._ready())

    @contextlib.contextmanager
    def least_busy(self) -> Iterator[PooledWorker]:
        with self._lock:
            replica = min(self._replicas, key=lambda each: (each.gone.is_set(), each.load))
            replica.load += 1
        try:
            yield replica
        finally:
            with self._lock:
                replica.load -= 1

    def call(self, replica: PooledWorker, method: str, *args: Any) -> Future[Any]:
        """It fails with `WorkerLost` if the worker dies, and then no result of it is ever seen."""
        return self._submit(self._call(replica, method, args))

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left
            keepers = [self._loop.create_task(self._keep(i)) for i in range(len(self._replicas))]
            runner.run(self._closing.wait())
            del keepers

    async def _ready(self) -> None:
        async with self._changed:
            while all(replica.gone.is_set() for replica in self._replicas):
                if len(self._failures) == len(self._replicas):
                    raise self._failures[-1]
                await self._changed.wait()

    async def _call(self, replica: PooledWorker, method: str, args: tuple[Any, ...]) -> Any:
        if replica.gone.is_set():
            raise WorkerLost(f"The {replica.worker} is gone.")
        answer = asyncio.ensure_future(replica.worker.call(method, *args).result())
        gone = asyncio.ensure_future(replica.gone.wait())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done() and not isinstance(answer.exception(), WorkerLost):
                return answer.result()
        finally:
            answer.cancel()
            gone.cancel()
        # Meanwhile the loss of its neighbours shows, so that the work does not go to one of them.
        await asyncio.sleep(1.5 * _BEAT)
        replica.gone.set()
        raise WorkerLost(f"The {replica.worker} is gone.")

    async def _keep(self, index: int) -> None:
        alive = True
        while alive:
            replica = self._replicas[index]
            cause = await self._watch(replica)
            replica.gone.set()
            log.warning("%s It is replaced, and its work is done again.", cause)
            try:
                worker = await self._cluster.replace(self._role, index, self._factory)
                self._replicas[index] = PooledWorker(worker)
            except Exception as error:
                log.warning("The %s could not be replaced. %s", replica.worker, error)
                self._failures.append(error)
                alive = False
            async with self._changed:
                self._changed.notify_all()

    async def _watch(self, replica: PooledWorker) -> str:
        """Returns, with the cause, when the worker is lost."""
        worker = replica.worker
        while not replica.gone.is_set():
            seconds = self._cluster.settings.timeout
            try:
                await Call(worker, worker.actor.place.remote()).result(seconds)
            except WorkerLost as error:
                return f"{str(error).rstrip('.')}."
            except WorkerTimeout:
                return f"The {worker} was silent for {seconds:g} s (cluster.timeout)."
            await asyncio.sleep(_BEAT)
        return f"The {worker} could not be reached."
