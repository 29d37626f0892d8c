"""What a program may use, and how it ended."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from reinforge.core.errors import ReinforgeError

Isolation = Literal["bubblewrap", "off"]  # not "none", which unsets a setting

# Time spent waiting for a core is not charged, but a program ends by this multiple of its limit.
WALL_FACTOR = 3


class SandboxError(ReinforgeError):
    """The sandbox failed, which says nothing of the program."""


@dataclass(frozen=True)
class Limits:
    memory_mb: int = 1024  # each process's address space, and the resident memory of all together
    processes: int = 32  # threads count too
    output_mb: float = 8  # on all streams together
    files_mb: int = 64  # in /tmp, and again in /dev/shm


class Ending(StrEnum):
    EXITED = "exited"
    TIME = "time"
    MEMORY = "memory"  # of several processes. One that asks for too much gets a MemoryError
    OUTPUT = "output"


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    exit_code: int  # negative: the signal that ended it
    seconds: float
    stdout: str
    stderr: str
    report: str  # what it wrote to descriptor 3, which nothing prints to by accident
