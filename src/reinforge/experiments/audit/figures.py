"""From the moments of an update, and the true gradient, to the figures that are reported."""

import math

import torch
from torch import Tensor

from reinforge.experiments.audit.estimate import Estimate, Moments
from reinforge.experiments.audit.policy import ENDS, LENGTH, PROMPTS, TabularPolicy
from reinforge.experiments.audit.results import Figures

_LENGTHS = {"short": LENGTH <= 2, "long": LENGTH > 2}
_ROUNDING = 1e-10


def figures_of(
    estimate: Estimate, index: int, drift: float, policy: TabularPolicy, truth: Tensor
) -> Figures:
    """For the policy at `index`, which is `policy`."""
    values = _values(estimate.moments, index, policy, truth)
    if not estimate.jackknife:
        return _figures(drift, values.tolist())
    others = torch.stack([_values(moments, index, policy, truth) for moments in estimate.jackknife])
    count = len(others)
    errors = ((count - 1) * others.var(0, correction=0)).sqrt()
    # Noise in the mean always lowers a cosine, so the jackknife's estimate of that is given back.
    cosine = (count * values[0] - (count - 1) * others[:, 0].mean()).clamp(-1, 1)
    values[:2] = torch.stack([cosine, _sine(cosine)])
    errors[1] = _sine(cosine - errors[0]) - values[1]
    return _figures(drift, values.tolist(), _figures(0.0, errors.tolist()))


def _values(moments: Moments, index: int, policy: TabularPolicy, truth: Tensor) -> Tensor:
    update, variance = moments.mean[index], moments.variance[index]
    if update.norm() <= _ROUNDING * variance.sqrt():
        update = update * math.nan  # it has no direction
    along = (update * truth).sum()
    cosine = (along / update.norm() / truth.norm()).clamp(-1, 1)
    bias = (along.clamp(min=0) / update.square().sum() * update - truth).norm() / truth.norm()

    # Regress the advantages that the update acts on upon the true ones, over parts of the replies.
    implied, true = policy.advantages(update), policy.advantages(truth)
    chances = policy.prefix_probabilities() * ENDS
    both, alone = chances * implied * true, chances * true**2
    by_prompt = both.sum((1, 2)) / alone.sum((1, 2))
    overall = both.sum() / alone.sum()
    # Lengths are compared within prompts, as the harder ones have the longer replies.
    alone = alone * by_prompt[:, None, None]
    by_length = torch.stack([both[:, m].sum() / alone[:, m].sum() for m in _LENGTHS.values()])
    weights = torch.cat([by_prompt / overall, by_length]).where(overall > 0, math.nan)
    return torch.cat([torch.stack([cosine, bias, variance / update.square().sum()]), weights])


def _sine(cosine: Tensor) -> Tensor:
    return (1 - cosine.clamp(0, 1) ** 2).sqrt()


def _figures(drift: float, values: list[float], errors: Figures | None = None) -> Figures:
    cosine, bias, variance, *weights = (value if math.isfinite(value) else None for value in values)
    by_prompt = dict(zip(PROMPTS, weights, strict=False))
    by_length = dict(zip(_LENGTHS, weights[len(PROMPTS) :], strict=True))
    return Figures(drift, cosine, bias, variance, by_prompt, by_length, errors)
