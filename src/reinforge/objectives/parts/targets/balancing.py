"""Weights that are found over the whole batch, for a term's `scale`."""

import torch
from torch import Tensor


def balanced_classes(correct: Tensor) -> Tensor:
    """N / (2 n), where n of the N replies are right, or wrong, like this one."""
    alike = torch.where(correct, correct.sum(), (~correct).sum())
    return len(correct) / (2 * alike.double())
