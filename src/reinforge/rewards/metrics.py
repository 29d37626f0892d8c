"""What a step's scores add up to."""

from collections.abc import Iterable
from statistics import fmean

from reinforge.core.records import Episode, Metrics
from reinforge.core.scores import Status

_SHARES = {"no_answer": Status.NO_ANSWER, "timeouts": Status.TIMEOUT, "errors": Status.ERROR}


def score_metrics(episodes: Iterable[Episode]) -> Metrics:
    """The mean of each reward and component, and the shares of episodes that went wrong."""
    episodes = list(episodes)
    metrics: Metrics = {}
    for label in dict.fromkeys(label for e in episodes for label in e.scores):
        scores = [s for e in episodes if (s := e.scores.get(label)) and s.value is not None]
        metrics[f"reward/{label}"] = mean([s.value or 0.0 for s in scores])
        for name in dict.fromkeys(name for s in scores for name in s.components):
            values = [s.components[name] for s in scores if name in s.components]
            metrics[f"reward/{label}/{name}"] = mean(values)
        if any(s.placed for s in scores):
            sums = [sum(part.value or 0.0 for part in s.placed) for s in scores]
            metrics[f"reward/{label}/placed"] = mean(sums)
    is_graded = any(e.scores or e.reward is not None for e in episodes)  # a run may have no reward
    metrics["ungraded"] = mean([e.reward is None for e in episodes]) if is_graded else None
    for name, status in _SHARES.items():
        metrics[name] = mean([any(s.status is status for s in e.scores.values()) for e in episodes])
    return metrics


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are there."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
