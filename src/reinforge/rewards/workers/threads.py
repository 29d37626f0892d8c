"""Threads for work that waits on a server, a model or a process, while the event loop samples."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")
Setup = Callable[[threading.Event], AbstractContextManager[Any]]


class Threads:
    """Runs at most `size` jobs at once, in the order given. Threads start as they are needed.

    Each thread enters `setup(closing)` and passes the value to its jobs. By default that is
    `closing` itself, an event that is set when jobs should give up. This is not a
    ThreadPoolExecutor, because Python waits for those at exit: a silent server would block Ctrl-C.
    """

    def __init__(self, size: int, setup: Setup = nullcontext) -> None:
        self._size, self._setup = size, setup
        self._lock = threading.RLock()
        self._reset()

    async def run(self, job: Callable[[threading.Event], T]) -> T:
        return await asyncio.wrap_future(self.start(job))

    def start(self, job: Callable[[Any], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.put((future, job))
            if not self._idle.acquire(blocking=False) and len(self._threads) < self._size:
                shared = self._setup, self._jobs, self._idle, self._closing
                thread = threading.Thread(None, _serve, "reinforge-grading", shared, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def close(self, *, wait: bool = True) -> None:
        """Later jobs start new threads. Wait for a model: torch aborts if Python exits under it."""
        with self._lock:
            threads = self._threads
            self._closing.set()
            for _ in threads:
                self._jobs.put(None)
            self._reset()
        for thread in threads if wait else ():
            if thread is not threading.current_thread():  # a finaliser may run on any thread
                thread.join()

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle, self._closing = threading.Semaphore(0), threading.Event()
        self._threads: list[threading.Thread] = []


def _serve(
    setup: Setup, jobs: queue.SimpleQueue[Any], idle: threading.Semaphore, closing: threading.Event
) -> None:
    with setup(closing) as argument:
        for future, job in iter(jobs.get, None):
            if closing.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(argument))
                except Exception as error:
                    future.set_exception(error)
            if jobs.empty():
                idle.release()
