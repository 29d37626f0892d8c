"""An event loop on a thread, for connections that outlast the loops that use them."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        runner, stop = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        self._loop = loop = runner.get_loop()

        def serve() -> None:
            with runner:  # leaving it cancels every task, and waits for each to end
                runner.run(stop.wait())

        def end() -> None:
            loop.call_soon_threadsafe(stop.set)
            if thread is not threading.current_thread():
                thread.join()

        thread = threading.Thread(target=serve, name=name, daemon=True)
        thread.start()
        self.close = weakref.finalize(self, end)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)
