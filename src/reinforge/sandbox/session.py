"""A sandbox as its caller sees it."""

import contextlib
import functools
import marshal
import os
import selectors
import signal
import subprocess
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from types import CodeType
from typing import IO, cast

from reinforge.core.errors import UserError
from reinforge.sandbox import bubblewrap
from reinforge.sandbox.records import WALL_FACTOR, Ending, Isolation, Limits, Outcome, SandboxError

_GRACE_SECONDS = 20.0  # for starting and clearing up, on a machine that is very busy
_WAKING_SECONDS = 0.2  # an exception that is sent to a thread arrives only when it wakes
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # a verdict must not depend on the order of a set
    "MALLOC_ARENA_MAX": "1",  # each further arena reserves 64 MB of the address space
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Sandbox(contextlib.AbstractContextManager["Sandbox"]):
    """Runs programs one after another. They share a working folder, and nothing else.

    It ends with the thread that opened it.
    """

    def __init__(self, limits: Limits | None = None, isolation: Isolation = "bubblewrap") -> None:
        self._limits = limits or Limits()
        confine = [] if isolation == "off" else bubblewrap.command(self._limits)
        python = [str(bubblewrap.interpreter()), "-S", "-P", "-B", "-X", "utf8", "-c"]
        with contextlib.ExitStack() as stack:
            home = bubblewrap.HOME if confine else stack.enter_context(TemporaryDirectory())
            self._errors = stack.enter_context(TemporaryFile())
            self._process = subprocess.Popen(
                [*confine, *python, _supervisor(), *bubblewrap.packages()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                cwd="/" if confine else home,
                env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
                start_new_session=True,
            )
            self._requests = cast(IO[bytes], self._process.stdin)
            self._replies = stack.enter_context(cast(IO[bytes], self._process.stdout))
            stack.callback(self._stop)
            self._stack = stack.pop_all()

    def run(
        self, source: str | CodeType, *, stdin: str | bytes = "", seconds: float = 5.0
    ) -> Outcome:
        """Run Python source or code. When this returns, every process that it started has ended.

        `stdin` is in no process's memory until the program reads it.
        """
        longest = seconds * WALL_FACTOR
        given = stdin if isinstance(stdin, bytes) else stdin.encode(errors="replace")
        request = marshal.dumps((source, len(given), seconds, longest, asdict(self._limits)))
        with contextlib.suppress(BrokenPipeError):  # reading then finds why
            self._requests.writelines([len(request).to_bytes(8), request, given])
            self._requests.flush()
        deadline, data = time.monotonic() + longest + _GRACE_SECONDS, bytearray()
        while b"\n" not in data:
            data += self._read(deadline)
        head, _, data = data.partition(b"\n")
        ending, code, taken, *sizes = head.decode().split()
        streams = []
        for size in map(int, sizes):
            while len(data) < size:
                data += self._read(deadline)
            streams.append(data[:size].decode(errors="replace"))
            del data[:size]
        return Outcome(Ending(ending), int(code), float(taken), *streams)

    def close(self) -> None:
        self._stack.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, deadline: float) -> bytes:
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            is_ready = selector.select(_WAKING_SECONDS)
            while not is_ready and time.monotonic() < deadline:
                is_ready = selector.select(_WAKING_SECONDS)
        if is_ready and (data := os.read(self._replies.fileno(), 1 << 16)):
            return data
        self._stop()
        self._errors.seek(0)
        said = self._errors.read(10_000).decode(errors="replace").strip().rpartition("\n")[2]
        if said.startswith("bwrap:"):
            said += (
                ". The system must allow user namespaces, which Docker's defaults and Ubuntu's "
                "AppArmor rules do not: see docs/reference/verifiers.md"
            )
        raise SandboxError(said or "the sandbox stopped answering")

    def _stop(self) -> None:
        if self._process.returncode is not None:
            return
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        with selectors.DefaultSelector() as selector:  # `wait` with a timeout would poll
            selector.register(self._replies, selectors.EVENT_READ)
            while selector.select(_GRACE_SECONDS):
                if not os.read(self._replies.fileno(), 1 << 16):
                    break
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def require(isolation: Isolation, setting: str) -> None:
    """Refuse at once if no program could run. `setting` is where a user chooses `isolation`."""
    try:
        with Sandbox(isolation=isolation) as sandbox:
            outcome = sandbox.run("import json", seconds=_GRACE_SECONDS)
        if outcome.exit_code != 0:
            raise SandboxError(f"Python does not start in it ({outcome.stderr.strip()[-200:]})")
    except (SandboxError, OSError) as error:
        raise UserError(
            f"Code that a model wrote runs only in a sandbox, but {error}. Or, where that code "
            f"may read and change whatever you can, choose --set {setting}=off."
        ) from error


@functools.cache
def _supervisor() -> str:
    return Path(__file__).with_name("supervisor.py").read_text(encoding="utf-8")
