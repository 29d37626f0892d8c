"""What an evaluation adds to a policy's plain score."""

import functools
import logging
from pathlib import Path
from statistics import fmean

from reinforge.config.settings.control import ControlSettings
from reinforge.control.datasets.sources import metadata_of, read_dataset
from reinforge.control.episodes import Evaluator, summary
from reinforge.control.evaluation.actors import actor_for
from reinforge.control.evaluation.candidates import likeliest
from reinforge.control.evaluation.recorder import BEHAVIOURS, Behaviour
from reinforge.control.evaluation.single_episode import record_video
from reinforge.control.evaluation.variation import Point, Vary, grid_of, varied
from reinforge.control.policy import Policy
from reinforge.control.spaces import as_gymnasium
from reinforge.core.errors import UserError
from reinforge.runs.files import PathLike, Row

log = logging.getLogger("reinforge")


def extra_scores(
    settings: ControlSettings, policy: Policy, seed: int, vary: Vary | None, video: PathLike | None
) -> Row:
    row: Row = {}
    if video is not None:
        row["video"] = _video(settings, policy, seed, Path(video).expanduser())
    if vary:
        row["varied"] = _grid_scores(grid_of(vary), settings, policy, seed)
    if settings.data:
        try:
            row["behaviour"] = _behaviour(settings.data.source, policy)
        except UserError as error:  # the policy's own score stands without it
            log.warning("The data set's own return cannot be shown for comparison. %s", error)
    return row


def _video(settings: ControlSettings, policy: Policy, seed: int, path: Path) -> Row:
    assert settings.env is not None
    actor = actor_for(functools.partial(likeliest, policy), as_gymnasium(policy.spaces)[1], 0.0)
    episode = record_video(settings.env, actor, seed % 2**31, path)
    return {"file": str(path), "return": float(episode.returns()[0]), "length": len(episode)}


def _grid_scores(grid: list[Point], settings: ControlSettings, policy: Policy, seed: int) -> Row:
    """Every point has the same seed, so their differences are the parameters' doing."""
    points: list[Row] = []
    for point in grid:
        with Evaluator(varied(settings, point)) as evaluator:
            points.append({"at": point} | summary(evaluator.play(policy, seed), settings.cost_key))
    worst = min(points, key=lambda row: row["mean_return"])
    return {
        "mean_return": fmean(row["mean_return"] for row in points),
        "worst_return": worst["mean_return"],
        "worst_at": worst["at"],
        "points": points,
    }


def _behaviour(source: str, policy: Policy) -> Row:
    """The data set's return, and that of its best policy without noise, which is the fairer
    baseline (arXiv:2102.00714). Only a set that `record` wrote has the second."""
    if not (shares := [Behaviour(**row) for row in metadata_of(source).get(BEHAVIOURS, ())]):
        returns = read_dataset(source, *as_gymnasium(policy.spaces)).returns()
        return {"mean_return": float(returns.mean()), "best_without_noise": None}
    noiseless = {b.mean_return_without_noise for b in shares}
    best = max((value for value in noiseless if value is not None), default=None)
    mean = fmean([b.mean_return for b in shares], [b.episodes for b in shares])
    return {"mean_return": mean, "best_without_noise": best}
