"""Runs a coroutine from plain code, and turns Ctrl-C and SIGTERM into its cancellation."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from reinforge.core.errors import Interrupted, StateLost

T = TypeVar("T")
_GRACE = 5.0  # seconds for tasks that are already cancelled to clean up


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but also inside a running loop, such as a notebook's.

    A signal cancels the work at its next `await`, so code between awaits is never cut short.
    A second Ctrl-C does cut it short.
    """
    loop = asyncio.new_event_loop()
    task, asked = loop.create_task(work), threading.Event()

    def drive() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            try:
                return runner.get_loop().run_until_complete(task)
            finally:
                _end_tasks(loop)

    def stop() -> None:
        asked.set()
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)

    try:
        with _on_stop_signal(stop):
            if not _loop_is_running():
                return drive()
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(drive).result()
    except asyncio.CancelledError:
        raise Interrupted("Stopped.") from None
    except StateLost as error:  # a scheduler's signal reaches the workers too
        if asked.is_set():
            raise Interrupted("Stopped.") from error
        raise


def _end_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Those too that others start as they are cancelled, which `asyncio.Runner` would miss."""
    if ending := [task for task in asyncio.all_tasks(loop) if task.cancelling()]:
        loop.run_until_complete(asyncio.wait(ending, timeout=_GRACE))
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def _on_stop_signal(stop: Callable[[], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    asked = False

    def handle(number: int, frame: object) -> None:
        nonlocal asked
        if asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not asked:
            asked = True
            stop()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
