"""Where a reward function runs: in a killable worker if one can import it, else in a thread."""

import asyncio
import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from reinforge.config.code_bundle import source_at
from reinforge.config.lookup import file_of, label_of
from reinforge.config.parts import Part
from reinforge.config.settings import GradingSettings
from reinforge.core.scores import Score
from reinforge.rewards.verifiers import Verifier
from reinforge.rewards.workers.calls import Address, Call, failure
from reinforge.rewards.workers.in_process import WorkerThread, restore_output
from reinforge.rewards.workers.pool import Pool
from reinforge.rewards.workers.process import CannotLoad, WorkerProcess

_MOST_WORKERS = 8
log = logging.getLogger("reinforge")


class Workers:
    """All of a grader's workers. They start when first needed, after `close` too."""

    def __init__(self, settings: GradingSettings) -> None:
        self.settings = settings
        self.processes = Pool(settings.workers or _cores(), partial(WorkerProcess, settings))
        self.functions: list[WorkerFunction] = []
        self._threads: dict[int, Pool] = {}

    def pack_functions(self, dumps: Callable[[Any], bytes]) -> bool:
        """Pickles the functions that no worker can import. Returns whether any runs in a worker."""
        for function in self.functions:
            function.pack(dumps)
        return any(function.in_worker for function in self.functions)

    @contextlib.contextmanager
    def using(self, pool: Pool) -> Iterator[None]:
        """Meanwhile `pool` takes the place of this machine's processes."""
        local, self.processes = self.processes, pool
        local.close()
        try:
            yield
        finally:
            self.processes = local
            pool.close()

    def thread_of(self, function: Callable[..., Any]) -> Pool:
        """One thread for each function, however many labels it has: it need not be thread-safe."""
        if id(function) not in self._threads:
            self._threads[id(function)] = Pool(1, WorkerThread)
        return self._threads[id(function)]

    def close(self) -> None:
        for pool in (self.processes, *self._threads.values()):
            pool.close()
        restore_output()


class WorkerFunction:
    """One part's function, callable on the workers."""

    def __init__(self, part: Part, workers: Workers, verifier: Verifier | None = None) -> None:
        self._part, self._workers = part, workers
        self._may_run_here = verifier is None and not isinstance(part.name, str)
        self._address: Address | None = None
        workers.functions.append(self)
        if not _is_picklable(part.settings):
            return
        if verifier is not None:
            function = verifier.function
            self._address = Address(function.__module__, function.__name__, None, verifier.preload)
        elif not workers.settings.in_process:
            self._address = _address(part)

    @property
    def in_worker(self) -> bool:
        return self._address is not None

    def pack(self, dumps: Callable[[Any], bytes]) -> None:
        part = self._part
        if self.in_worker or self._workers.settings.in_process:
            return
        if not _is_picklable(part.settings):
            log.warning("%s runs on the controller: one of its settings cannot be sent.", part)
            return
        try:
            self._address = Address("", label_of(part.name), pickled=dumps(part.function))
        except Exception as error:
            log.warning("%s runs on the controller, as it cannot be sent: %s", part, error)

    async def __call__(self, call: Call) -> list[Score]:
        if self._address is not None:
            try:
                future = self._workers.processes.submit(self._address, call)
                return await asyncio.wrap_future(future)
            except OSError as error:
                return call.all_get(failure(f"a worker could not be started: {error}"))
            except CannotLoad as error:
                if not self._may_run_here:
                    return call.all_get(failure(str(error)))
                # An object from a module that this process loaded in some way of its own.
                is_copy = self._address is not None and self._address.pickled
                level = logging.WARNING if is_copy else logging.DEBUG
                log.log(level, "%s runs in-process: %s", self._part, error)
                self._address = None
        function = self._part.function
        return await asyncio.wrap_future(self._workers.thread_of(function).submit(function, call))


def _is_picklable(settings: Mapping[str, Any]) -> bool:
    try:
        return b"__main__" not in pickle.dumps(dict(settings))
    except Exception:  # a setting, such as a lambda, that cannot leave this process
        return False


def _address(part: Part) -> Address | None:
    function = part.function
    if isinstance(part.name, str) and ":" in part.name:
        module, _, attribute = part.name.rpartition(":")
        if path := file_of(part.name):
            return Address(str(path.resolve()), attribute, source_at(path))
        return None if module == "__main__" else Address(module, attribute)
    module, attribute = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    home = sys.modules.get(module)
    if module == "__main__" or getattr(home, "__spec__", None) is None:
        return None
    return Address(module, attribute) if getattr(home, attribute, None) is function else None


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)
