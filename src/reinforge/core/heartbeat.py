"""How far this process has got, by which another can tell a long piece of work from a hang."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_beats = 0


@dataclass(frozen=True)
class Heartbeat:
    beats: int  # micro-batches begun
    moved: int  # bytes: in memory, read, written, and of the downloads under way on this node
    cpu_seconds: float


def beat() -> None:
    global _beats
    _beats += 1


def heartbeat() -> Heartbeat:
    process = psutil.Process()
    moved = process.memory_info().rss + _downloaded()
    with contextlib.suppress(AttributeError, OSError, ValueError, psutil.Error):  # only on Linux
        counters = process.io_counters()
        moved += counters.read_chars + counters.write_chars
    return Heartbeat(_beats, moved, time.process_time())


def _downloaded() -> int:
    """By any process, since one that needs the same file only waits for its lock."""
    from huggingface_hub import constants

    total = 0
    for file in Path(constants.HF_HUB_CACHE).glob("*/blobs/*.incomplete"):
        with contextlib.suppress(OSError):  # it has just been completed
            total += file.stat().st_size
    return total
