"""A worker as the controller sees it: calls, bounded waits, and its errors as our own."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from reinforge.cluster.actor import ActorLocation, RemoteError
from reinforge.cluster.layout import Role
from reinforge.core.errors import ReinforgeError, StateLost

POLL = 1.0  # seconds between a watchdog's checks
_CLOSING = 10  # seconds for a worker to tidy up before it is killed
_LESS_MEMORY = {
    "learner": "more cluster.learners, or a lower learner.memory_gb or learner.micro_batch_tokens",
    "sampler": "fewer cluster.samplers, or a lower rollout.cache_gb",
    "reward_worker": "fewer grading.workers",
    "env_worker": "a lower rollout.concurrent_episodes",
}


class RemoteTraceback(Exception):
    """The cause of an error that a worker raised: its traceback there."""


class Worker:
    """An actor that holds one object. Its methods, plain or async, run on one event loop."""

    def __init__(self, role: Role, index: int, actor: Any) -> None:
        self.role, self.index, self.actor = role, index, actor
        self.place: ActorLocation | None = None  # known once it has started

    def __str__(self) -> str:
        where = f" (pid {self.place.pid} on {self.place.host})" if self.place else ""
        return f"{self.role.replace('_', ' ')} {self.index}{where}"

    def call(self, method: str, *args: Any) -> "Call":
        """Begin a call. An argument that is an `ObjectRef` arrives as its value."""
        return Call(self, self.actor.call.remote(method, *args))

    def kill(self) -> None:
        ray.kill(self.actor)

    def error_of(self, error: BaseException) -> Exception:
        """What to raise for a worker's `RemoteError`, or for Ray's report of its death."""
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, RemoteError):
            return self._raised(cause)
        if isinstance(error, ray.exceptions.RayTaskError):  # as in unpickling the arguments
            return ReinforgeError(f"The {self} failed:\n{error}")
        lost = LearnerLost if self.role == "learner" else WorkerLost
        if isinstance(error, ray.exceptions.ActorUnavailableError):
            return lost(f"The {self} cannot be reached. Its node may be gone.")
        report, advice = str(error).strip(), _LESS_MEMORY[self.role]
        if "running low on memory" in report:
            return lost(f"The {self} died. Its node ran out of memory. Try {advice}.")
        reason = report.splitlines()[-1].partition(". ")[0].rstrip(".")
        # Ray cannot tell the system's kill from any other, and names it as one cause.
        hint = f" If the system killed it for memory, try {advice}." * ("OOM killer" in report)
        return lost(f"The {self} died. Ray says: {reason}.{hint}")

    def _raised(self, failure: RemoteError) -> Exception:
        error: Exception
        if failure.kind is None:
            error = ReinforgeError(f"The {self} failed:\n{failure.trace.rstrip()}")
        elif failure.kind is ray.exceptions.ObjectLostError:
            error = LearnerLost(f"The weights' node was lost before the {self} read them.")
        else:
            error = failure.kind(failure.message)
        error.__cause__ = RemoteTraceback(f"in the {self}\n{failure.trace}")
        return error


@dataclass(frozen=True)
class Call:
    """A call under way. `ref` holds its result in the object store, owned by the controller."""

    worker: Worker
    ref: Any

    async def result(
        self, timeout: float | None = None, doing: str = "answer", grace: float = 0.5
    ) -> Any:
        """`doing` completes "The sampler 0 did not ...", which is raised after `timeout`.

        `grace` is a second wait: the first may have run out while this process was blocked.
        """
        future = asyncio.ensure_future(self._result())
        try:
            for wait in (timeout, grace):
                if (await asyncio.wait([future], timeout=wait))[0]:
                    return future.result()
            raise _late([self], timeout, doing)
        finally:
            future.cancel()

    async def _result(self) -> Any:
        with self._translating():
            return await self.ref

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except ray.exceptions.RayError as error:
            ours = self.worker.error_of(error)
            raise ours from ours.__cause__


def results(
    calls: Sequence[Call],
    timeout: float | None = None,
    doing: str = "answer",
    check: Callable[[], None] | None = None,
) -> list[Any]:
    """Block for all. The first failure is raised at once, since the rest may wait for it.

    A death goes before an error, which may only be its echo in a collective operation.
    `check` stands in for `timeout`: it is called while they wait, and raises to end the wait.
    """
    waiting = {call.ref: call for call in calls}
    deadline, values = None if timeout is None else time.monotonic() + timeout, {}
    while waiting:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        done, _ = ray.wait(list(waiting), timeout=POLL if check else left)
        if check and not done:
            check()
            continue
        if not done:
            raise _late(list(waiting.values()), timeout, doing)
        call = waiting.pop(done[0])
        try:
            with call._translating():
                values[call.ref] = ray.get(call.ref)
        except (LearnerLost, WorkerLost):
            raise
        except Exception:
            _raise_any_death([other.worker for other in calls if other is not call])
            raise
    return [values[call.ref] for call in calls]


def stop(workers: Sequence[Worker]) -> None:
    """Let each object `close`, if it has that method and is not stuck, and end the processes."""
    closing = [w.actor.close.remote() for w in workers if w.place and w.role != "learner"]
    try:
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING)
    finally:
        for worker in workers:
            worker.kill()


def _raise_any_death(workers: Sequence[Worker]) -> None:
    pings = {worker.actor.place.remote(): worker for worker in workers}
    for ref in ray.wait(list(pings), num_returns=len(pings), timeout=3)[0] if pings else ():
        with Call(pings[ref], ref)._translating():
            ray.get(ref)


class WorkerTimeout(ReinforgeError):
    """A worker did not answer in time."""


def _late(calls: Sequence[Call], timeout: float | None, doing: str) -> WorkerTimeout:
    who = " and the ".join(str(call.worker) for call in calls)
    return WorkerTimeout(
        f"The {who} did not {doing} within {timeout:g} s. If that can take longer, raise "
        "cluster.timeout."
    )


class WorkerLost(ReinforgeError):
    """A worker's process or node is gone. Its work may be given to another."""


class LearnerLost(StateLost):
    """A learner is gone, and its shard with it. The run goes back to its last checkpoint."""
