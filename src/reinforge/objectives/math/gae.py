"""Generalised advantage estimation on plain tensors, whose last dimension is time."""

import torch
from torch import Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    discounts: Tensor | float,
    decays: Tensor | float,
) -> Tensor:
    """A_t = r_t + discount_t V'_t - V_t + discount_t decay_t A_(t + 1). arXiv:1506.02438

    A discount of 0 ends an episode. A decay (lambda) of 0 cuts the trace and still bootstraps from
    `next_values`, as a time limit needs.
    """
    errors = rewards + discounts * next_values - values
    carried = torch.zeros_like(errors) + discounts * decays
    columns = [torch.zeros_like(errors[..., 0])]
    for error, share in zip(errors.unbind(-1)[::-1], carried.unbind(-1)[::-1], strict=True):
        columns.append(error + share * columns[-1])
    return torch.stack(columns[:0:-1], dim=-1)
