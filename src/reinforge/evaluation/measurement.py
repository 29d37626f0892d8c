"""The result of evaluating a run by its own objective."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reinforge.core.records import Metrics


@dataclass(frozen=True)
class Measurement:
    """The objective's loss and metrics, as one update on all the examples would find them."""

    tasks: int
    metrics: Metrics
    against: tuple[str, Measurement] | None = None  # another model's name, and its own

    @property
    def loss(self) -> float | None:
        return self.metrics["loss"]

    @property
    def measure(self) -> str:
        """What checkpoints and runs are ranked by. Higher is better."""
        return "accuracy" if "accuracy" in self.metrics else "negative_loss"

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"tasks": self.tasks, "mean_reward": None, "measure": self.measure}
        found |= self.metrics
        found["negative_loss"] = None if self.loss is None else -self.loss
        if self.against:
            found["against"] = {"name": self.against[0], **self.against[1].as_json()}
        return found
