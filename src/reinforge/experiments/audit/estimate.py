"""What enumeration and sampling both give: the first two moments of a batch's update."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Moments(NamedTuple):
    mean: Tensor  # [policies, *table]
    variance: Tensor  # [policies]: the mean squared distance of one batch's update from the mean


@dataclass(frozen=True)
class Estimate:
    moments: Moments
    count: int  # of groups enumerated, or of batches sampled
    jackknife: tuple[Moments, ...] = ()  # if sampled: again, without each block of batches
