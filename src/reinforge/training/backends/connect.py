"""Opening the backend that the settings ask for, and going on when a learner is lost there."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from reinforge.config.settings import Settings
from reinforge.core.errors import Interrupted, ReinforgeError, StateLost
from reinforge.core.extras import require_extra
from reinforge.runs.claim import set_status
from reinforge.runs.run import Run

if TYPE_CHECKING:
    from reinforge.envs.runtime.env_factory import EnvFactory
    from reinforge.rewards.grader import Grader
    from reinforge.training.planning.backend import Backend

RESTARTS = 3  # from one checkpoint
log = logging.getLogger("reinforge")


def require_ray(settings: Settings) -> None:
    if settings.cluster:
        require_extra("A run with `cluster` settings", "cluster")


@contextlib.contextmanager
def open_backend(
    settings: Settings, rewards: Grader, env_factory: EnvFactory, is_restart: bool = False
) -> Iterator[Backend]:
    """Each is imported only here, since torch and Ray take seconds."""
    if settings.cluster is None:
        from reinforge.training.backends.local import LocalBackend

        yield LocalBackend(settings)
        return
    require_ray(settings)
    from reinforge.cluster.session import connect
    from reinforge.training.backends.ray_cluster import RayBackend

    with connect(settings.cluster, is_restart) as cluster:
        yield RayBackend(settings, cluster, rewards, env_factory)


def restarting(attempt: Callable[[bool], None], run: Run) -> None:
    """Each attempt is what `--resume` would do, so nothing of a lost one lives on.

    It is told whether it is a restart.
    """
    losses: list[int] = []  # the checkpoint that each went back to
    while True:
        try:
            return attempt(bool(losses))
        except StateLost as error:
            cause = str(error)
        except Interrupted as stop:
            if not isinstance(stop.__cause__, StateLost):
                raise
            if run.exists:
                set_status(run, "interrupted")
            message = f"Stopped, and could not save. {stop.__cause__} {_how_to_go_on(run)}"
            raise Interrupted(message) from None
        losses.append(step := _last_saved(run))
        if losses.count(step) > RESTARTS:
            message = f"{cause} The run has restarted {RESTARTS} times without a new checkpoint."
            if run.exists:
                set_status(run, "failed", error=message)
            raise ReinforgeError(f"{message} {_how_to_go_on(run)}")
        log.warning("%s Restarting from step %d.", cause, step)


def _last_saved(run: Run) -> int:
    return max(run.checkpoints.steps(), default=0)


def _how_to_go_on(run: Run) -> str:
    return f"To go on from step {_last_saved(run)}: reinforge train --out {run.path} --resume"
