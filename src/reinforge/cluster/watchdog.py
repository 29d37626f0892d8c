"""Notices learners that are alive and get nowhere."""

import time
from collections.abc import Sequence
from typing import Any

import ray

from reinforge.cluster.worker import POLL, Call, LearnerLost, Worker, results
from reinforge.core.heartbeat import Heartbeat

_PROGRESS = 4 << 20  # bytes; Ray's own messages and logs move fewer
_BUSY = 0.5  # of a core
_BUSY_PATIENCE = 3  # the factor for one that computes: it may be in a very long micro-batch


class Watchdog:
    """Watches one call to all learners. Any one's progress counts, as others may wait for it."""

    def __init__(self, workers: Sequence[Worker], patience: float) -> None:
        self._workers, self._patience = workers, patience
        self._asked: dict[Worker, Any] = {}
        self._marks: dict[Worker, Heartbeat] = {}  # at each one's last progress
        self._cpu: dict[Worker, tuple[float, float]] = {}  # when last heard, and its CPU seconds
        self._looked = time.monotonic()
        self._waited = self._spent = 0.0  # seconds without progress, and their cost in patience

    def check(self) -> None:
        """Called every `POLL` seconds of the wait. It never blocks."""
        now, is_busy = time.monotonic(), False
        # More than this went by while the controller itself was suspended.
        elapsed, self._looked = min(now - self._looked, 5 * POLL), now
        silent = []
        for worker in self._workers:
            if (found := self._heard(worker)) is None:
                silent.append(worker)
                continue
            then, cpu_seconds = self._cpu.get(worker, (now, found.cpu_seconds))
            is_busy |= found.cpu_seconds - cpu_seconds > _BUSY * (now - then)
            self._cpu[worker] = now, found.cpu_seconds
            mark = self._marks.get(worker)
            if not mark or found.beats > mark.beats or abs(found.moved - mark.moved) > _PROGRESS:
                self._marks[worker], self._waited, self._spent = found, 0, 0
        self._waited += elapsed
        self._spent += elapsed / (_BUSY_PATIENCE if is_busy else 1)
        if self._spent > self._patience:
            who = " and the ".join(map(str, silent or self._workers))
            raise LearnerLost(
                f"The {who} {'gave no sign of life' if silent else 'made no progress'} for "
                f"{self._waited:.0f} s. If one micro-batch can take that long, raise "
                "cluster.timeout."
            )

    def _heard(self, worker: Worker) -> Heartbeat | None:
        """The answer to the last request, if it has come; and then it asks again."""
        found, ref = None, self._asked.get(worker)
        if ref is not None:
            if not ray.wait([ref], timeout=0)[0]:
                return None
            (found,) = results([Call(worker, ref)])
        self._asked[worker] = worker.actor.heartbeat.remote()
        return found
