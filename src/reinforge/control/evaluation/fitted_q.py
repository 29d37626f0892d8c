"""Fitted Q evaluation (arXiv:1903.08738), with a Q that is linear in kernel features.

Q_k, the value with k steps left, is the least-squares fit to r + discount E Q_(k-1)(s', a'). Being
linear, each fit is one solve, so the whole horizon and every fold cost seconds, with nothing to
tune. With discrete observations and actions the features are a table, and the fit is exact.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from reinforge.analysis.statistics import Estimate, t_quantile
from reinforge.control.datasets.dataset import Arrays, Dataset, arrays_in, take
from reinforge.control.evaluation.actors import Actor

WIDEST = 256  # numbers in an observation; distances between images say nothing of their values
_CENTRES, _NEIGHBOURS, _FOLDS = 1024, 12, 10
_APART = 1000.0  # the distance between two discrete values, in deviations of a continuous one
# At 0 the fit is plain least squares, which can diverge; at 1 it is averaging, which cannot.
_DAMPING = (0.03, 0.1, 0.3)


@dataclass(frozen=True)
class Fit:
    estimate: Estimate  # its interval is the jackknife's, over folds of episodes
    # For the doubly robust estimate. Each episode's come from the fit that left its fold out.
    starts: np.ndarray  # V(s) at each episode's first step
    errors: np.ndarray  # r + discount V(s') - Q(s, a) at each step


class Features:
    """The share that each of the nearest centres has in a pair of observation and action."""

    def __init__(self, dataset: Dataset, generator: np.random.Generator) -> None:
        arrays = [*arrays_in(dataset.observations), dataset.actions]
        self._scales = [
            1 / np.where(spread := array.std(0, dtype=float), spread, np.inf)
            if array.dtype.kind == "f"
            else _APART
            for array in arrays
        ]
        points = self._points(dataset.observations, dataset.actions)
        self._centres = KDTree(_spread_out(points, generator))
        self.recorded = self(dataset.observations, dataset.actions)

    def __call__(self, observations: Arrays, actions: np.ndarray) -> sparse.csr_array:
        nearest = np.arange(min(_NEIGHBOURS, self._centres.n)) + 1
        distances, centres = self._centres.query(self._points(observations, actions), nearest)
        width = distances[:, -1:].clip(1e-6, 10.0) / 2
        shares = np.exp((distances[:, :1] ** 2 - distances**2) / width**2)
        shares /= shares.sum(1, keepdims=True)
        starts = np.arange(len(shares) + 1) * len(nearest)
        shape = len(shares), self._centres.n
        features = sparse.csr_array((shares.ravel(), centres.ravel(), starts), shape)
        features.eliminate_zeros()
        return features

    def expected(
        self, actor: Actor, observations: Arrays, generator: np.random.Generator
    ) -> sparse.csr_array:
        choices = actor.choices(observations, generator)
        return sum(sparse.diags_array(w) @ self(observations, actions) for actions, w in choices)

    def _points(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        pairs = zip([*arrays_in(observations), actions], self._scales, strict=True)
        return np.hstack([(array * scale).reshape(len(actions), -1) for array, scale in pairs])


def _spread_out(points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each next centre is drawn by its distance from those so far, so rare places get some too."""
    points = points[generator.permutation(len(points))[: 20 * _CENTRES]]
    chosen, gaps = [0], np.linalg.norm(points - points[0], axis=1)
    while len(chosen) < _CENTRES and gaps.any():
        totals = gaps.cumsum()
        chosen.append(int(totals.searchsorted(generator.random() * totals[-1], "right")))
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return points[chosen]


def fit_q(dataset: Dataset, features: Features, actor: Actor, discount: float, horizon: int) -> Fit:
    generator, firsts = np.random.default_rng(0), [rows.start for rows in dataset.episodes]
    starts = features.expected(actor, take(dataset.observations, firsts), generator)
    going_on = sparse.diags_array(float(discount) * ~dataset.terminated)
    now, then = features.recorded, features.expected(actor, dataset.next_observations, generator)
    backup = _Backup(now, going_on @ then, dataset.rewards.astype(float), horizon)
    episode = dataset.episode_numbers
    left = horizon - (np.arange(len(dataset)) - np.array(firsts)[episode])
    folds = min(_FOLDS, len(firsts))
    fold_of = np.arange(len(firsts)) % folds
    kept = [fold_of[episode] != fold for fold in range(folds)]
    whole, *partial = _stable_fits(backup, [np.ones(len(dataset), bool), *kept])
    values, errors, means = np.zeros(len(firsts)), np.zeros(len(dataset)), []
    for fold, (rows, q) in enumerate(zip(kept, partial, strict=True)):
        from_start, out = starts @ q[horizon], fold_of == fold
        means.append(from_start[~out].mean())
        values[out], errors[~rows] = from_start[out], backup.on(~rows).errors(q, left[~rows])
    value = float((starts @ whole[horizon]).mean())
    half = t_quantile(folds - 1) * float(np.sqrt((folds - 1) * np.var(means)))
    return Fit(Estimate(value, value - half, value + half), values, errors)


def _stable_fits(backup: "_Backup", subsets: list[np.ndarray]) -> list[np.ndarray]:
    """A fit to each subset of the steps, with the least damping at which none diverges."""
    for damping in _DAMPING:
        fits = (backup.on(rows).solve(damping) for rows in subsets)
        if len(stable := list(itertools.takewhile(backup.is_stable, fits))) == len(subsets):
            return stable
    return [backup.on(rows).solve(damping=1.0) for rows in subsets]


@dataclass(frozen=True)
class _Backup:
    now: sparse.csr_array  # [steps, centres]
    then: sparse.csr_array  # expected under the policy, discounted, and 0 after a true ending
    rewards: np.ndarray
    horizon: int

    def on(self, rows: np.ndarray) -> "_Backup":
        return _Backup(self.now[rows], self.then[rows], self.rewards[rows], self.horizon)

    def solve(self, damping: float) -> np.ndarray:
        """q[k], the weights of Q with k steps left."""
        mass = sparse.diags_array(self.now.sum(0) * damping + 1e-9)
        gram = splu(((1 - damping) * (self.now.T @ self.now) + mass).tocsc(), "MMD_AT_PLUS_A")
        earned, moved = self.now.T @ self.rewards, (self.now.T @ self.then).tocsr()
        q = np.zeros((self.horizon + 1, len(earned)))
        for left in range(self.horizon):
            q[left + 1] = gram.solve(earned + moved @ q[left])
        return q

    def is_stable(self, q: np.ndarray) -> bool:
        """Whether Q stays near the returns that these rewards allow."""
        low, high = (self.horizon * pick(self.rewards, initial=0) for pick in (np.min, np.max))
        distance = np.abs(self.now @ q[-1] - (low + high) / 2)
        return bool((distance <= high - low).all())

    def errors(self, q: np.ndarray, left: np.ndarray) -> np.ndarray:
        def value(features: sparse.csr_array, left: np.ndarray) -> np.ndarray:
            cells = features.tocoo()
            return np.bincount(cells.row, cells.data * q[left[cells.row], cells.col], len(left))

        return self.rewards + value(self.then, left - 1) - value(self.now, left)
