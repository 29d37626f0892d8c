"""A queue of calls, served by threads that each watch one worker.

Deadlines are kept by those threads and start when a worker takes the call, so neither the queue
nor a blocked event loop can use them up. Nothing here belongs to an event loop.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from reinforge.core.scores import Score
from reinforge.rewards.workers.calls import Call
from reinforge.rewards.workers.threads import Threads


class Worker(Protocol):
    def run(self, target: Any, call: Call) -> list[Score]: ...

    def close(self) -> None: ...


class Pool(Threads):
    def __init__(self, size: int, new_worker: Callable[[threading.Event], Worker]) -> None:
        super().__init__(size, lambda closing: contextlib.closing(new_worker(closing)))

    def submit(self, target: Any, call: Call) -> Future[list[Score]]:
        return self.start(lambda worker: worker.run(target, call))
