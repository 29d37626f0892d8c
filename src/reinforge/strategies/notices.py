"""Saying in the log, once, that a part has run into one of its bounds."""

import logging
from collections.abc import Iterable

from reinforge.config.parts import Part
from reinforge.core.records import Metrics

log = logging.getLogger("reinforge")


class Notices:
    def __init__(self, parts: Iterable[Part]) -> None:
        self._unsaid = {
            metric: f"{part} {sentence}"
            for part in parts
            for metric, sentence in part.info.warns.items()
        }

    def see(self, metrics: Metrics, step: int) -> None:
        for metric in [metric for metric in self._unsaid if metrics.get(metric)]:
            log.warning("step %d: %s `%s` counts this.", step, self._unsaid.pop(metric), metric)
