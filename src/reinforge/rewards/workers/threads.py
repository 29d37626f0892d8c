"""Threads for rewards that wait on a server or run a model, while the event loop samples."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """At most `size` jobs at once. They belong to no event loop, and start again after `close`.

    This is no ThreadPoolExecutor because Python waits for those at exit, and a silent server would
    then hold up Ctrl-C.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()

    async def run(self, job: Callable[[threading.Event], T]) -> T:
        """The job gets an event that is set when it should give up."""
        future: Future[T] = Future()
        self._jobs.put((future, job))
        if len(self._threads) < self._size:
            thread = threading.Thread(target=_serve, args=(self._jobs, self._closing), daemon=True)
            thread.start()
            self._threads.append(thread)
        return await asyncio.wrap_future(future)

    def close(self, *, wait: bool) -> None:
        """A job that runs a model must be waited for: torch aborts if Python exits under it."""
        jobs, threads = self._jobs, self._threads
        self._closing.set()
        self._reset()
        for _ in threads:
            jobs.put(None)
        for thread in threads if wait else ():
            if thread is not threading.current_thread():  # a finaliser may run on any thread
                thread.join()

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []


def _serve(jobs: queue.SimpleQueue[Any], closing: threading.Event) -> None:
    for future, job in iter(jobs.get, None):
        if closing.is_set():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job(closing))
            except Exception as error:
                future.set_exception(error)
