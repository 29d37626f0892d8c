"""Grading on actors. Each has its own killable processes, so verdicts are as on one machine."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import pickle
import threading
from collections.abc import Iterator
from typing import Any

import ray

from reinforge.cluster.session import Cluster
from reinforge.cluster.worker import WorkerLost
from reinforge.cluster.worker_pool import WorkerPool
from reinforge.config.settings import GradingSettings
from reinforge.core.scores import Score
from reinforge.rewards.grader import Grader
from reinforge.rewards.workers.calls import STOPPED, Address, Call, failure, unreadable, unsendable
from reinforge.rewards.workers.pool import Pool
from reinforge.rewards.workers.process import CannotLoad, WorkerProcess

_TRIES = 3  # a call may itself be what ends its actor
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def remote_rewards(cluster: Cluster, rewards: Grader) -> Iterator[None]:
    """Meanwhile the rewards' functions run on `cluster.reward_workers`, if there are any."""
    share, workers = cluster.layout.shares["reward_worker"], rewards.workers
    with contextlib.ExitStack() as stack:
        if share.count and workers.pack_functions(ray.cloudpickle.dumps):
            each = workers.settings.workers or max(int(share.cpus), 1)
            factory = functools.partial(_RewardActor, workers.settings, each)
            pool = stack.enter_context(WorkerPool(cluster, "reward_worker", factory))
            threads = Pool(share.count * each, functools.partial(_OnActors, pool))
            stack.enter_context(workers.using(threads))
        elif share.count:
            logging.getLogger("reinforge").warning(
                "cluster.reward_workers does nothing: no reward of this run goes to a worker."
            )
        yield


class _RewardActor:
    def __init__(self, settings: GradingSettings, size: int) -> None:
        self._pool = Pool(size, functools.partial(WorkerProcess, settings))

    async def run(self, target: Address, message: bytes) -> list[Score] | Score | CannotLoad:
        try:
            call = pickle.loads(message)
        except Exception as error:
            return unreadable(error)
        try:
            return await asyncio.wrap_future(self._pool.submit(target, call))
        except CannotLoad as error:
            return error

    def close(self) -> None:
        self._pool.close()


class _OnActors:
    """A worker of the controller's pool. The clock runs on the actor, once work starts."""

    def __init__(self, pool: WorkerPool, closing: threading.Event) -> None:
        self._pool, self._closing = pool, closing

    def run(self, target: Address, call: Call) -> list[Score]:
        try:
            message = pickle.dumps(call)
        except Exception as error:
            return call.all_get(unsendable(error))
        for _ in range(_TRIES):
            try:
                self._result(self._pool.ready())
                with self._pool.least_busy() as replica:
                    answer = self._result(self._pool.call(replica, "run", target, message))
            except WorkerLost:
                continue
            except concurrent.futures.CancelledError:
                return call.all_get(STOPPED)
            if isinstance(answer, CannotLoad):
                raise answer
            return call.all_get(answer) if isinstance(answer, Score) else answer
        return call.all_get(failure(f"its reward worker died {_TRIES} times while grading it"))

    def close(self) -> None:
        pass

    def _result(self, future: concurrent.futures.Future[Any]) -> Any:
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            if self._closing.is_set() and future.cancel():
                break
        return future.result()
