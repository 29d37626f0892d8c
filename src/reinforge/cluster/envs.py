"""Tools, environments and agents on actors. An episode stays on the one that it began on."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from reinforge.cluster.crew import Crew, Member
from reinforge.cluster.errors import WorkerLost
from reinforge.cluster.session import Cluster
from reinforge.envs.harness import Harness
from reinforge.envs.hosting import Episodes, hosted
from reinforge.envs.toolbox import Setup
from reinforge.envs.venue import Opener, VenueLost


@contextlib.contextmanager
def playing_on(cluster: Cluster, harness: Harness) -> Iterator[None]:
    """Meanwhile the harness's episodes run on `cluster.env_workers`, if there are any."""
    with contextlib.ExitStack() as stack:
        if cluster.settings.env_workers and harness.settings.has_turns:
            factory = functools.partial(Episodes, harness.settings)
            crew = stack.enter_context(Crew(cluster, "env_worker", factory))
            stack.callback(setattr, harness, "venue", harness.venue)
            harness.venue = _OnActors(crew)
        elif cluster.settings.env_workers:
            logging.getLogger("reinforge").warning(
                "cluster.env_workers does nothing without --tool, --env or --agent."
            )
        yield


@dataclass(frozen=True)
class _OnActors:
    crew: Crew

    async def ready(self) -> None:
        await asyncio.wrap_future(self.crew.ready())

    @contextlib.asynccontextmanager
    async def open(self, opener: Opener[Any], setup: Setup) -> AsyncIterator[Any]:
        with self.crew.least_busy() as member:
            async with hosted(functools.partial(self._send, member), opener, setup) as stand_in:
                yield stand_in

    async def _send(self, member: Member, method: str, *args: Any) -> Any:
        try:
            return await asyncio.wrap_future(self.crew.call(member, method, *args))
        except WorkerLost as error:
            raise VenueLost(str(error)) from error
