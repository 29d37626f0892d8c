"""Reductions over [episodes, tokens] that see only the tokens of a mask."""

import numpy as np
import torch
from torch import Tensor


def row_sum(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, 0.0).sum(1, keepdim=True)


def row_mean(x: Tensor, mask: Tensor) -> Tensor:
    return row_sum(x, mask) / mask.sum(1, keepdim=True).clamp(min=1)


def row_max(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, -torch.inf).amax(1, keepdim=True)


def row_quantile(x: Tensor, mask: Tensor, q: float) -> Tensor:
    return torch.where(mask, x, torch.nan).nanquantile(q, dim=1, keepdim=True)


def mean(x: Tensor, mask: Tensor) -> Tensor:
    return row_sum(x, mask).sum() / mask.sum().clamp(min=1)


def covariance(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """(x - mean x) (y - mean y), at each token."""
    return (x - mean(x, mask)) * (y - mean(y, mask))


def quantile(x: Tensor, mask: Tensor, q: float) -> Tensor:
    """Interpolated linearly; 0 for an empty mask."""
    # torch's own refuses more than 2^24 values, which a large batch has.
    return x.new_tensor(np.quantile(x[mask].detach().numpy(), q) if mask.any() else 0)


def largest(x: Tensor, mask: Tensor, count: int) -> Tensor:
    """The mask's `count` largest tokens, and any that tie with them: order plays no part."""
    if count <= 0 or not mask.any():
        return torch.zeros_like(mask)
    return mask & (x >= x[mask].topk(min(count, int(mask.sum()))).values[-1])


def following(x: Tensor) -> Tensor:
    """x at the next token, and 0 after the last. `x` must be 0 at padding."""
    return torch.nn.functional.pad(x[:, 1:], (0, 1))


def to_go(x: Tensor, discount: float = 1.0) -> Tensor:
    """The sum over this and later tokens. `x` must be 0 at padding."""
    if discount == 1:
        return x.flip(1).cumsum(1).flip(1)
    columns = [torch.zeros_like(x[:, 0])]
    for column in reversed(x.unbind(1)):
        columns.append(column + discount * columns[-1])
    return torch.stack(columns[:0:-1], dim=1)
