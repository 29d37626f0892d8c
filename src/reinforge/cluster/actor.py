"""The body of every actor: it builds one object, and calls its methods by name."""

import contextlib
import inspect
import os
import socket
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from reinforge.core.errors import ReinforgeError, SamplerLost, UserError, is_out_of_memory
from reinforge.core.heartbeat import Heartbeat, heartbeat

# A thread of its own, which answers while a call blocks the event loop.
HEARTBEAT_GROUP = "heartbeat"


@dataclass(frozen=True)
class ActorLocation:
    pid: int
    host: str
    address: str  # by which the other nodes reach it
    gpus: tuple[str, ...]


class RemoteError(Exception):
    """A worker's error as text, since the error itself may not survive pickling."""

    def __init__(self, kind: type[Exception] | None, message: str, trace: str) -> None:
        super().__init__(kind, message, trace)
        self.kind, self.message, self.trace = kind, message, trace


class Actor:
    def __init__(self, environment: Mapping[str, str], folder: str) -> None:
        os.environ.update(environment)  # before torch is imported
        with contextlib.suppress(OSError):  # another node need not have it
            os.chdir(folder)
        # A sampler reads weights between two tokens, and means to block meanwhile.
        with contextlib.suppress(AttributeError):  # a joined cluster may have another Ray
            ray._private.worker.blocking_get_inside_async_warned = True
        self._object: Any = None

    async def place(self) -> ActorLocation:
        gpus = tuple(map(str, ray.get_gpu_ids()))
        address = ray.util.get_node_ip_address()
        return ActorLocation(os.getpid(), socket.gethostname(), address, gpus)

    async def build(self, *steps: bytes) -> None:
        """The last step makes the object. Each is unpickled only once those before it have run."""
        with _as_text():
            for step in steps:
                self._object = await awaited(ray.cloudpickle.loads(step))

    async def call(self, method: str, /, *args: Any) -> Any:
        with _as_text():
            return await awaited(getattr(self._object, method), *args)

    @ray.method(concurrency_group=HEARTBEAT_GROUP)
    async def heartbeat(self) -> Heartbeat:
        return heartbeat()

    async def close(self) -> None:
        if hasattr(self._object, "close"):
            await self.call("close")


async def awaited(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    return await result if inspect.iscoroutine(result) else result


@contextlib.contextmanager
def _as_text() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise failure_of(error) from None


def failure_of(error: Exception) -> RemoteError:
    known = (UserError, SamplerLost, ReinforgeError, OSError, ray.exceptions.ObjectLostError)
    kind: type[Exception] | None = next((k for k in known if isinstance(error, k)), None)
    if is_out_of_memory(error):
        kind = MemoryError
    return RemoteError(kind, str(error), "".join(traceback.format_exception(error)))
