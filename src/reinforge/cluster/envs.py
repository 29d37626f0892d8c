"""Tools, environments and agents on actors. An episode stays on the one that it began on."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from reinforge.cluster.session import Cluster
from reinforge.cluster.worker import WorkerLost
from reinforge.cluster.worker_pool import PooledWorker, WorkerPool
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.envs.runtime.executor import ExecutorLost, Opener
from reinforge.envs.runtime.remote_executor import HostedEpisodes, hosted
from reinforge.envs.tool_calling.toolbox import Setup


@contextlib.contextmanager
def remote_envs(cluster: Cluster, env_factory: EnvFactory) -> Iterator[None]:
    """Meanwhile episodes run on `cluster.env_workers`, if there are any."""
    with contextlib.ExitStack() as stack:
        if cluster.settings.env_workers and env_factory.settings.has_turns:
            factory = functools.partial(HostedEpisodes, env_factory.settings)
            pool = stack.enter_context(WorkerPool(cluster, "env_worker", factory))
            stack.callback(setattr, env_factory, "executor", env_factory.executor)
            env_factory.executor = _OnActors(pool)
        elif cluster.settings.env_workers:
            logging.getLogger("reinforge").warning(
                "cluster.env_workers does nothing without --tool, --env or --agent."
            )
        yield


@dataclass(frozen=True)
class _OnActors:
    pool: WorkerPool

    async def ready(self) -> None:
        await asyncio.wrap_future(self.pool.ready())

    @contextlib.asynccontextmanager
    async def open(self, opener: Opener[Any], setup: Setup) -> AsyncIterator[Any]:
        with self.pool.least_busy() as replica:
            async with hosted(functools.partial(self._send, replica), opener, setup) as proxy:
                yield proxy

    async def _send(self, replica: PooledWorker, method: str, *args: Any) -> Any:
        try:
            return await asyncio.wrap_future(self.pool.call(replica, method, *args))
        except WorkerLost as error:
            raise ExecutorLost(str(error)) from error
