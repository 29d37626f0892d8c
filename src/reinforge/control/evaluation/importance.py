"""Estimates that reweight recorded steps by how much likelier the policy was to take them."""

from dataclasses import dataclass

import numpy as np

from reinforge.analysis.statistics import LEVEL, Estimate
from reinforge.control.datasets.dataset import Dataset

_RESAMPLES, _AT_ONCE = 1000, 100


@dataclass(frozen=True)
class ImportanceWeights:
    """w[i, t], the product of episode i's ratios up to step t. It stays as it is after the end."""

    dataset: Dataset
    discount: float
    logs: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, log_ratios: np.ndarray, discount: float) -> "ImportanceWeights":
        return cls(dataset, discount, _padded(dataset, log_ratios).cumsum(1))

    @property
    def effective_episodes(self) -> float:
        """(sum w)^2 / sum w^2 over whole episodes: how many the weighted data are worth."""
        final = self._scaled[:, -1]
        return float(final.sum() ** 2 / (final**2).sum()) if final.any() else 0.0

    def importance_sampling(self) -> Estimate | None:
        """Per decision: mean_i sum_t discount^t w[i, t] r[i, t] (Precup et al., 2000)."""
        with np.errstate(over="ignore", invalid="ignore"):
            each = (np.exp(self.logs) * self._discounted(self.dataset.rewards)).sum(1)
        is_defined = self.effective_episodes and np.isfinite(each).all()
        return self._bootstrapped(each, np.zeros_like(self.logs)) if is_defined else None

    def weighted(self) -> Estimate | None:
        """Importance sampling with each step's weights normalised: biased, but far steadier."""
        if not self.effective_episodes:
            return None
        return self._bootstrapped(np.zeros(len(self.logs)), self._discounted(self.dataset.rewards))

    def doubly_robust(self, starts: np.ndarray, errors: np.ndarray) -> Estimate | None:
        """A model's value of each start, plus the weighted estimate of the model's errors
        r + discount V(s') - Q(s, a) (arXiv:1604.00923)."""
        if not self.effective_episodes:
            return None
        return self._bootstrapped(starts, self._discounted(errors))

    @property
    def _scaled(self) -> np.ndarray:
        """Each step's weights over their largest, which cannot overflow."""
        return np.exp(self.logs - np.nan_to_num(self.logs.max(0), neginf=0.0))

    def _discounted(self, values: np.ndarray) -> np.ndarray:
        return _padded(self.dataset, values) * self.discount ** np.arange(self.logs.shape[1])

    def _bootstrapped(self, plain: np.ndarray, reweighted: np.ndarray) -> Estimate:
        """The mean of `plain` plus each step's weighted mean of `reweighted`, over episodes."""
        weights, count = self._scaled, len(plain)
        terms = weights * reweighted

        def estimates(times: np.ndarray) -> np.ndarray:
            """`times` has a row per resample: how often each episode was drawn."""
            totals = times @ weights
            return times @ plain / count + (times @ terms / np.where(totals, totals, 1)).sum(1)

        value = float(estimates(np.ones((1, count)))[0])
        if count < 2:
            return Estimate(value)
        generator, draws = np.random.default_rng(0), []
        for _ in range(_RESAMPLES // _AT_ONCE):
            drawn = generator.integers(count, size=(_AT_ONCE, count))
            draws.append(estimates(np.array([np.bincount(d, None, count) for d in drawn], float)))
        return Estimate(value, *np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist())


def _padded(dataset: Dataset, values: np.ndarray) -> np.ndarray:
    """[episodes, steps], with zeros after each end."""
    lengths = np.array([rows.stop - rows.start for rows in dataset.episodes])
    table = np.zeros((len(lengths), lengths.max()))
    table[np.arange(lengths.max()) < lengths[:, None]] = values
    return table
