"""The learning rate of a run that sets none."""

from reinforge.config.schedules import Schedule
from reinforge.config.settings import OfflineSettings

FULL, ADAPTER = 2e-6, 2e-5  # for RL and preferences, on a model of `LARGE` parameters or more
LARGE = 1.5e9
MOST = 10  # the largest factor for being small: what SmolLM2-135M needs
SUPERVISED = 10  # the factor for imitation and for reward models


def default_lr(parameters: int, has_adapter: bool, offline: OfflineSettings) -> float:
    """FULL * s, or ADAPTER * sqrt(s), to one digit, where s = clip(LARGE / parameters, 1, MOST).

    `parameters` are those that a token passes through. An adapter's rate grows more slowly, since
    its rank stays the same as the model shrinks.
    """
    small = min(max(LARGE / parameters, 1), MOST)
    lr = ADAPTER * small**0.5 if has_adapter else FULL * small
    if offline.reward_head or offline.examples in ("demonstrations", "scored"):
        lr *= SUPERVISED
    return float(f"{lr:.0e}")


def describe_lr(lr: float | Schedule) -> str:
    return " to ".join(f"{value:g}" for value in (lr.values if isinstance(lr, Schedule) else [lr]))
