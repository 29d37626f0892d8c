"""Where the user's code of an episode runs: in this process, or on a worker.

An opener makes an episode's session from an `EnvFactory`. A session's methods are async, take and
return plain data, and keep their own time limits, so a remote executor can return a proxy for it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from reinforge.envs.tool_calling.toolbox import Setup

if TYPE_CHECKING:
    from reinforge.envs.runtime.env_factory import EnvFactory

T = TypeVar("T")
Opener = Callable[["EnvFactory", Setup], AbstractAsyncContextManager[T]]


class ExecutorLost(Exception):
    """The episode's state has gone with its worker. It can be played again."""


class Crashed(Exception):
    """The user's code failed elsewhere. The message is the error with its line."""


class Executor(Protocol):
    async def ready(self) -> None:
        """Wait until it can take an episode. An error here ends the run."""

    def open(self, opener: Opener[T], setup: Setup) -> AbstractAsyncContextManager[T]: ...


@dataclass(frozen=True)
class LocalExecutor:
    env_factory: EnvFactory

    async def ready(self) -> None:
        pass

    def open(self, opener: Opener[T], setup: Setup) -> AbstractAsyncContextManager[T]:
        return opener(self.env_factory, setup)
