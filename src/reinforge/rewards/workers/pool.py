"""A queue of calls, served by threads that each watch one worker.

Deadlines are kept by those threads and start when a worker takes the call, so neither the queue
nor a blocked event loop can use them up. Nothing here belongs to an event loop.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from reinforge.core.scores import Score
from reinforge.rewards.workers.calls import Call


class Worker(Protocol):
    def run(self, target: Any, call: Call) -> list[Score]: ...

    def stop(self) -> None: ...


class Pool:
    """Calls start in the order given. Workers start as they are needed, after `close` too."""

    def __init__(self, size: int, new_worker: Callable[[threading.Event], Worker]) -> None:
        self._size, self._new_worker = size, new_worker
        self._lock = threading.RLock()
        self._reset()

    def submit(self, target: Any, call: Call) -> Future[list[Score]]:
        future: Future[list[Score]] = Future()
        with self._lock:
            self._calls.put((future, target, call))
            if not self._idle.acquire(blocking=False) and len(self._threads) < self._size:
                thread = threading.Thread(
                    target=self._serve,
                    args=(self._calls, self._idle, self._closing),
                    name="reinforge-grading",
                    daemon=True,
                )
                thread.start()
                self._threads.append(thread)
        return future

    def close(self) -> None:
        with self._lock:
            threads = self._threads
            self._closing.set()
            for _ in threads:
                self._calls.put(None)
            self._reset()
        for thread in threads:
            if thread is not threading.current_thread():  # a finaliser may run on any thread
                thread.join()

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def _serve(
        self, calls: queue.SimpleQueue[Any], idle: threading.Semaphore, closing: threading.Event
    ) -> None:
        worker = self._new_worker(closing)
        try:
            for future, target, call in iter(calls.get, None):
                if closing.is_set():
                    future.cancel()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(worker.run(target, call))
                    except Exception as error:
                        future.set_exception(error)
                if calls.empty():
                    idle.release()
        finally:
            worker.stop()
