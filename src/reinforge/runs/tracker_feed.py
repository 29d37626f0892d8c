"""Feeds a tracker from a thread of its own, so that it can neither stop nor slow the training."""

import logging
import math
import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from reinforge.config.settings import TrackingSettings
from reinforge.config.tables import leaves, read_toml
from reinforge.core.credentials import masked
from reinforge.core.extras import missing_extra
from reinforge.runs.files import Row, write_text
from reinforge.runs.run import Run
from reinforge.runs.trackers import TRACKERS, Tracker, TrackerStart

PATIENCE = 30.0  # seconds that the end of a run waits for a tracker that makes no progress
_FAILURES = 10  # in a row, after which a tracker is given up
log = logging.getLogger("reinforge")


def feeds(run: Run, settings: TrackingSettings) -> list["TrackerFeed"]:
    return [TrackerFeed(name, run, settings) for name in TRACKERS if getattr(settings, name)]


class TrackerFeed:
    """A `Listener`."""

    def __init__(self, name: str, run: Run, settings: TrackingSettings) -> None:
        self._name, self._run, self._settings = name, run, settings
        self._id_file = run.path / "tracking" / f"{name}.id"
        self._rows: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._step, self._sent = 0, 0
        self._failed = self._warned = False

    def started(self, step: int) -> None:
        self._step = step
        if not self._id_file.exists():  # a tracker that joins on resume gets the earlier steps
            past = [(row, "") for row in self._run.metrics]
            past += [(row, "eval/") for row in self._run.evals]
            for row, prefix in sorted(past, key=lambda item: item[0]["step"]):
                self._put(row, prefix)
        self._thread.start()

    def stepped(self, row: Row) -> None:
        if self._thread.is_alive():
            self._put(row, "")

    def evaluated(self, row: Row) -> None:
        if self._thread.is_alive():
            self._put(row, "eval/")

    def ended(self, failed: bool) -> None:
        self._failed, sent = failed, None
        self._rows.put(None)
        while self._thread.is_alive() and sent != self._sent:
            sent = self._sent
            self._thread.join(PATIENCE)
        if self._thread.is_alive():
            self._warn("it does not answer, and has not had the last steps")

    def _put(self, row: Row, prefix: str) -> None:
        values = dict(_numbers({k: v for k, v in row.items() if k != "step"}, prefix))
        self._rows.put((row["step"], values))

    def _serve(self) -> None:
        try:
            tracker = self._open()
            self._send_all(tracker)
            tracker.close(self._failed)
        except ModuleNotFoundError as error:
            self._warn(f"{error}. {missing_extra('It', self._name)}")
        except BaseException as error:  # some clients exit when they cannot log in
            self._warn(f"{type(error).__name__}: {error}")

    def _open(self) -> Tracker:
        folder, settings = self._id_file.with_suffix(""), self._settings
        folder.mkdir(parents=True, exist_ok=True)
        previous_id = self._id_file.read_text() if self._id_file.exists() else None
        name = settings.name or "/".join(self._run.path.resolve().parts[-2:])
        config = dict(leaves(read_toml(self._run.config)))
        start = TrackerStart(folder, settings.project, name, config, self._step, previous_id)
        tracker = TRACKERS[self._name](start)
        write_text(self._id_file, tracker.id)
        return tracker

    def _send_all(self, tracker: Tracker) -> None:
        failures = 0
        for step, values in iter(self._rows.get, None):
            try:
                tracker.log(step, values)
                failures, self._sent = 0, self._sent + 1
            except Exception as error:
                self._warn(f"{type(error).__name__}: {error}")
                if (failures := failures + 1) == _FAILURES:
                    log.warning(
                        "tracking.%s is off from step %d, as it keeps failing.", self._name, step
                    )
                    return

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "tracking.%s failed (%s). Training is not affected, and metrics.jsonl has it all.",
                self._name,
                masked(cause),  # a client may quote its server's address
            )


def _numbers(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}{name}", float(value)
