"""The program that runs in a worker process.

The first message holds any code that was shipped to its parent. Then an `Address` loads a function,
and is answered with a number for it. (number, `Call`) calls that function, and is answered with
scores. A request that fails is answered with a failed score.
"""

import asyncio
import functools
import importlib
import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from reinforge.config.lookup import run_file
from reinforge.core.scores import Score
from reinforge.core.tracebacks import locate
from reinforge.rewards.workers.calls import Address, failure, perform, unreadable


def serve(descriptor: int) -> None:
    # A handler, not SIG_IGN, which the programs that a reward starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    os.set_inheritable(descriptor, False)
    connection, runner = Connection(descriptor), asyncio.Runner()
    functions: list[Callable[..., Any]] = []
    try:
        for bundle in reversed(connection.recv()):
            bundle.install()
        while True:
            connection.send(_answer(connection.recv_bytes(), functions, runner))
    except (EOFError, OSError):
        return


def _answer(
    message: bytes, functions: list[Callable[..., Any]], runner: asyncio.Runner
) -> list[Score] | Score | int:
    request = None
    try:
        request = pickle.loads(message)
        if isinstance(request, Address):
            functions.append(_load(request))
            return len(functions) - 1
    except BaseException as error:
        if request is None:
            return unreadable(error)
        return failure(f"a worker could not load it: {locate(error, request.module)}")
    number, call = request
    return perform(functions[number], call, runner)


def _load(address: Address) -> Callable[..., Any]:
    if address.preload:
        importlib.import_module(address.preload)
    if address.pickled:
        return pickle.loads(address.pickled)
    module: Any = (
        run_file(address.source) if address.source else importlib.import_module(address.module)
    )
    return functools.reduce(getattr, address.attribute.split("."), module)
