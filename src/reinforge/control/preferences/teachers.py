"""Teachers. Each gives, for every pair, 1 if the first is better, 0 if the second, 0.5 for a tie,
or NaN to skip the pair."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from reinforge.config.settings.base import Strings
from reinforge.control.preferences.segments import Segments

__all__ = ["higher_return", "ranked_factors"]


def higher_return(first: Segments, second: Segments) -> Tensor:
    """The segment with the higher sum of true rewards is better (arXiv:1706.03741)."""
    return ((first.reward.sum(1) - second.reward.sum(1)).sign() + 1) / 2


def ranked_factors(
    first: Segments,
    second: Segments,
    *,
    factors: Annotated[Strings, Field(min_length=1)],
    margin: Annotated[float, Field(ge=0)] = 1.0,
) -> Tensor:
    """The first factor whose sums differ by more than `margin` deviations decides, and a pair that
    none decides is skipped (arXiv:2309.02632). A factor is a key of `info`; "-key" prefers less."""
    answer = first.present.new_full((len(first.present),), torch.nan, dtype=torch.float32)
    for factor in factors:
        key = factor.removeprefix("-")
        sums = torch.stack([first.info[key].sum(1), second.info[key].sum(1)]).float()
        lead = (sums[0] - sums[1]) * (1 if key == factor else -1)
        decides = answer.isnan() & (lead.abs() > margin * sums.std())
        answer = torch.where(decides, (lead > 0).float(), answer)
    return answer
