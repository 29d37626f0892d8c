"""`control estimate`: what policies would earn, judged from recorded episodes alone."""

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reinforge.analysis.statistics import Estimate, t_interval
from reinforge.control.datasets.dataset import Dataset, arrays_in
from reinforge.control.datasets.sources import metadata_of, read_dataset, spaces_of
from reinforge.control.evaluation.actors import Actor, actor_for
from reinforge.control.evaluation.candidates import RANDOM, Checkpoints, Names, candidates
from reinforge.control.evaluation.fitted_q import WIDEST, Features, fit_q
from reinforge.control.evaluation.importance import ImportanceWeights
from reinforge.control.spaces import as_gymnasium
from reinforge.core.errors import UserError

ESTIMATORS = ("importance_sampling", "weighted", "doubly_robust", "fitted_q")
_ENOUGH = 20  # effective episodes, below which reweighted estimates and their intervals mislead


@dataclass(frozen=True)
class PolicyEstimates:
    """An estimate is None where the data do not allow it."""

    importance_sampling: Estimate | None = None
    weighted: Estimate | None = None
    doubly_robust: Estimate | None = None
    fitted_q: Estimate | None = None
    effective_episodes: float | None = None

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in ESTIMATORS:
            estimate = getattr(self, name)
            found |= estimate.as_json(name) if estimate else {name: None, f"{name}_interval": None}
        return found | {"effective_episodes": self.effective_episodes}


@dataclass(frozen=True)
class Estimates:
    policies: dict[str, PolicyEstimates]  # the highest estimate first
    ranked_by: str
    behaviour: Estimate  # the mean return of the recorded episodes
    discount: float
    horizon: int
    warnings: list[str]

    @property
    def undecided(self) -> list[tuple[str, str]]:
        """The pairs whose order the data do not show: their intervals overlap, or one has none."""
        ends = {name: getattr(row, self.ranked_by).interval for name, row in self.policies.items()}
        pairs = itertools.combinations(ends, 2)
        return [(a, b) for a, b in pairs if not (ends[a] and ends[b] and ends[a][0] > ends[b][1])]

    @property
    def verdicts(self) -> list[str]:
        """What can be said of each policy against those with lower estimates."""
        names, undecided, sentences = list(self.policies), self.undecided, []
        for place, name in enumerate(names, 1):
            near = [other for other in names[place:] if (name, other) in undecided]
            if beaten := [other for other in names[place:] if other not in near]:
                sentences.append(f"By {self.ranked_by}, {name} is better than {', '.join(beaten)}.")
            if near:
                sentences.append(f"We cannot tell whether {name} is better than {', '.join(near)}.")
        return sentences

    def as_json(self) -> dict[str, Any]:
        return {
            "ranking": list(self.policies),
            "undecided": list(map(list, self.undecided)),
            "ranked_by": self.ranked_by,
            "policies": {name: row.as_json() for name, row in self.policies.items()},
            **self.behaviour.as_json("behaviour_return"),
            "discount": self.discount,
            "horizon": self.horizon,
            "warnings": self.warnings,
        }


def estimate(
    policies: Names,
    data: str | os.PathLike[str],
    *,
    discount: float = 1.0,
    noise: float = 0.0,
    checkpoint: Checkpoints = "last",
    horizon: int | None = None,
) -> Estimates:
    """Estimate policies' returns from recorded episodes, as `reinforge control estimate` does.

    :param policies: One or more run folders. The name "random" is the uniform policy.
    :param data: The episodes, as a Minari data set's folder or id, or an HDF5 file.
    :param discount: The discount per step. At 1, returns are comparable with those of `evaluate`.
    :param noise: The noise with which the policies are taken to act, as for `record`.
    :param checkpoint: "last", "best", "all", a checkpoint's number, or a list of these.
    :param horizon: The most steps in an episode. The default is the data set's time limit.
    :return: An object whose `policies` maps names to estimates, best first. Read its `warnings`.
    """
    found, has_random = candidates(policies, checkpoint)
    if found:
        surest = min(found, key=lambda candidate: candidate.policy.spaces.is_guessed)
        spaces = surest.policy.spaces
        for candidate in found:
            candidate.policy.fit_to(spaces, f"the environment of {surest.name}", candidate.name)
    else:
        spaces = spaces_of(data)
    observed, acted = as_gymnasium(spaces)
    dataset = read_dataset(data, observed, acted)
    actors = {candidate.name: actor_for(candidate.choose, acted, noise) for candidate in found}
    if has_random:
        actors[RANDOM] = actor_for(None, acted, noise)
    about = metadata_of(data)
    limit = (json.loads(about.get("env_spec") or "{}") | about).get("max_episode_steps")
    steps = max(limit or 0, _longest(dataset)) if horizon is None else horizon
    estimates = estimate_actors(dataset, actors, discount, steps)
    if not (horizon or limit) and dataset.terminated[dataset.ended].all():
        estimates.warnings.append(
            f"The data set gives no time limit, so its longest episode ({steps} steps) is used. "
            "That underrates a policy that would last longer. Give the real limit with --horizon."
        )
    return estimates


def estimate_actors(
    dataset: Dataset, actors: Mapping[str, Actor], discount: float, horizon: int
) -> Estimates:
    """Each one's expected discounted return in an episode of at most `horizon` steps."""
    if not 0 <= discount <= 1:
        raise UserError(f"--discount {discount}: give a number from 0 to 1.")
    if horizon < _longest(dataset):
        raise UserError(f"--horizon {horizon}: an episode has {_longest(dataset)} steps. Raise it.")
    if len(dataset.episodes) < 2:
        raise UserError("The data set has one episode, and an estimate needs many. Record more.")
    is_narrow = sum(array[0].size for array in arrays_in(dataset.observations)) <= WIDEST
    features = Features(dataset, np.random.default_rng(0)) if is_narrow else None
    each = {n: _estimates(dataset, features, a, discount, horizon) for n, a in actors.items()}
    thin = [name for name, row in each.items() if (row.effective_episodes or 0) < _ENOUGH]
    ranked_by = "weighted" if not features else "fitted_q" if thin else "doubly_robust"
    if lacking := [name for name, row in each.items() if getattr(row, ranked_by) is None]:
        raise UserError(
            f"{lacking[0]} cannot be estimated: the observations are too wide for fitted Q, and "
            "importance sampling needs noise. Record with --noise, and give --noise here too."
        )
    order = sorted(each, key=lambda name: -getattr(each[name], ranked_by).value)
    warnings = []
    if not _explored(dataset).any():
        warnings.append(
            "The set has no action_log_probs, or was recorded without noise, so only fitted Q can "
            "be given."
        )
    elif any(row.effective_episodes is None for row in each.values()):
        warnings.append("Continuous actions without --noise have no density to reweight by.")
    elif thin:
        warnings.append(
            f"For {', '.join(thin)}, the data are worth fewer than {_ENOUGH} episodes, so the "
            "estimates that use importance sampling, and their intervals, are unreliable."
        )
    if ranked_by == "fitted_q":
        warnings.append("Fitted Q's interval leaves out its model's error, which can be large.")
    behaviour = t_interval([dataset.returns(discount)])
    return Estimates({n: each[n] for n in order}, ranked_by, behaviour, discount, horizon, warnings)


def _estimates(
    dataset: Dataset, features: Features | None, actor: Actor, discount: float, horizon: int
) -> PolicyEstimates:
    fit = features and fit_q(dataset, features, actor, discount, horizon)
    explored = _explored(dataset)
    part = dataset if explored.all() else dataset.only(explored)
    log_probs = actor.log_probs(part.observations, part.actions) if len(part) else None
    if log_probs is None or part.log_probs is None:
        return PolicyEstimates(fitted_q=fit.estimate if fit else None)
    weights = ImportanceWeights.of(part, log_probs - part.log_probs, discount)
    rows = dataset.episode_numbers
    return PolicyEstimates(
        weights.importance_sampling(),
        weights.weighted(),
        weights.doubly_robust(fit.starts[explored], fit.errors[explored[rows]]) if fit else None,
        fit.estimate if fit else None,
        weights.effective_episodes,
    )


def _explored(dataset: Dataset) -> np.ndarray:
    """The episodes that can be reweighted. One whose every action was certain covers no other."""
    if dataset.log_probs is None or dataset.actions.dtype.kind == "f":
        return np.full(len(dataset.episodes), dataset.log_probs is not None)
    return np.bincount(dataset.episode_numbers, dataset.log_probs != 0) > 0


def _longest(dataset: Dataset) -> int:
    return max(rows.stop - rows.start for rows in dataset.episodes)
