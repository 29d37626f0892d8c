"""Calls in this process, for functions that no worker can import or that share state with it."""

import asyncio
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from reinforge.core.scores import Score
from reinforge.rewards.workers.calls import STOPPED, Call, perform, timed_out

_POLL_SECONDS = 0.05


class WorkerThread:
    """Runs one call at a time. A thread cannot be killed, so one that hangs is left behind."""

    def __init__(self, closing: threading.Event) -> None:
        self._closing = closing
        self._thread: _Caller | None = None

    def run(self, target: Callable[..., Any], call: Call) -> list[Score]:
        if self._thread is None:
            self._thread = _Caller()
            self._thread.start()
        if sys.stdout is not None and not isinstance(sys.stdout, _Output):
            sys.stdout = _Output(sys.stdout)
        answer: queue.SimpleQueue[list[Score]] = queue.SimpleQueue()
        self._thread.calls.put((target, call, answer))
        deadline = time.monotonic() + call.seconds
        while not self._closing.is_set():
            late = time.monotonic() > deadline
            try:
                return answer.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if late:
                    self.close()
                    return call.all_get(timed_out(call.seconds))
        return call.all_get(STOPPED)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.calls.put(None)
            self._thread = None


def restore_output() -> None:
    if isinstance(sys.stdout, _Output):
        sys.stdout = sys.stdout.original


class _Caller(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="reinforge-reward", daemon=True)
        self.calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self) -> None:
        with asyncio.Runner() as runner:
            for function, call, answer in iter(self.calls.get, None):
                answer.put(perform(function, call, runner))


class _Output:
    """Standard output, except that what rewards print goes to standard error."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        in_reward = isinstance(threading.current_thread(), _Caller)
        return getattr(sys.stderr if in_reward else self.original, name)
