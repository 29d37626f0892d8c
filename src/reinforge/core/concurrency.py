"""Running awaitables side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Results in order. If one fails the rest are cancelled, and its own error is raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def shielded(awaitable: Awaitable[T]) -> T:
    """Like `asyncio.shield`, but the caller gets the result, and is cancelled at its next wait."""

    async def result() -> T:  # in a task, which the end of the event loop does cancel
        return await awaitable

    work, caller, cancelled = asyncio.create_task(result()), asyncio.current_task(), False
    assert caller is not None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            caller.uncancel()
            cancelled = True
    if cancelled:
        asyncio.get_running_loop().call_soon(caller.cancel)
    return work.result()
