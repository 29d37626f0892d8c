"""A worker process, as its parent sees it: started on demand, watched, killed and replaced."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from reinforge.config.code_bundle import installed
from reinforge.config.settings import GradingSettings
from reinforge.core.scores import Score
from reinforge.rewards.workers.calls import STOPPED, Address, Call, failure, timed_out, unsendable

_LOAD_SECONDS = 300.0  # apart from the deadline: a reward's file may import torch or load a model
_POLL_SECONDS = 0.05
_POLLS_PER_SCAN = 20  # listing a process's children reads the whole process table

# Not multiprocessing: spawning runs the user's script again, and forking copies torch's threads.
_PROGRAM = (
    "import sys; descriptor = int(sys.argv[1]); sys.path[:] = sys.argv[2:]; del sys.argv[1:]; "
    "from reinforge.rewards.workers.main import serve; serve(descriptor)"
)
# Leads the worker's process group, and kills it once the parent's end of its input closes. No
# thread in the worker could do so: a long multiplication never releases the interpreter's lock.
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")


class CannotLoad(Exception):
    """A worker could not import the function."""


class _Failed(Exception):
    def __init__(self, score: Score) -> None:
        self.score = score


class WorkerProcess:
    """Runs one call at a time. It belongs to one thread."""

    def __init__(self, limits: GradingSettings, closing: threading.Event) -> None:
        self._limits, self._closing = limits, closing
        self._child: _Child | None = None

    def run(self, target: Address, call: Call) -> list[Score]:
        if self._child is not None and self._child.process.poll() is not None:
            self.close()  # it died while idle, which is no fault of this reply
        try:
            child = self._child = self._child or _Child()
            number = self._loaded(child, target)
            try:
                message = pickle.dumps((number, call))
            except Exception as error:
                return call.all_get(unsendable(error))
            memory = self._limits.memory_gb * 2**30
            answer = self._ask(child, message, call.seconds, child.baseline + memory)
            if child.resident() > child.baseline + memory:
                self.close()
            return call.all_get(answer) if isinstance(answer, Score) else answer
        except _Failed as error:
            self.close()
            return call.all_get(error.score)

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None

    def _loaded(self, child: "_Child", target: Address) -> int:
        if target not in child.numbers:
            before = child.resident() if child.numbers else 0
            try:
                number = self._ask(child, pickle.dumps(target), _LOAD_SECONDS, float("inf"))
            except _Failed as error:
                raise _Failed(failure(f"while a worker loaded it, {error.score.detail}")) from None
            if isinstance(number, Score):
                raise CannotLoad(number.detail)
            child.numbers[target] = number
            child.baseline += child.resident() - before
        return child.numbers[target]

    def _ask(self, child: "_Child", message: bytes, seconds: float, memory: float) -> Any:
        try:
            child.connection.send_bytes(message)
            deadline, polls = time.monotonic() + seconds, 0
            while True:
                # Read before the poll, so that an answer beats the clock if this thread stalls.
                late = time.monotonic() > deadline
                if child.connection.poll(0 if late else _POLL_SECONDS):
                    return child.connection.recv()
                polls += 1
                if late:
                    raise _Failed(timed_out(seconds))
                if self._closing.is_set():
                    raise _Failed(STOPPED)
                if child.process.poll() is not None:
                    raise EOFError
                if child.resident(with_children=polls % _POLLS_PER_SCAN == 0) > memory:
                    limit = self._limits.memory_gb
                    raise _Failed(failure(f"it took more than {limit:g} GB (grading.memory_gb)"))
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(1)
            code = child.process.returncode
            cause = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
            raise _Failed(failure(f"its worker process ended ({cause})")) from None


class _Child:
    def __init__(self) -> None:
        self.numbers: dict[Address, int] = {}
        self.baseline = 0  # bytes that starting and loading took
        self.connection: Connection
        self.connection, theirs = Pipe()
        # A group of its own also keeps the terminal's Ctrl-C away.
        self._guard = subprocess.Popen(
            _GUARD, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        )
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output may be promised to JSON
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self._usage = psutil.Process(self.process.pid)
        with contextlib.suppress(OSError):  # the first question shows that it has ended
            self.connection.send(installed())

    def resident(self, with_children: bool = False) -> int:
        try:
            children = self._usage.children(recursive=True) if with_children else []
            return sum(process.memory_info().rss for process in (self._usage, *children))
        except psutil.Error:  # one has just ended
            return 0

    def kill(self) -> None:
        # The guard is not reaped until after this, so its id still names our group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self.process.kill()  # in case it has left the group
        self.process.wait()
        self._guard.communicate()
        self.connection.close()
