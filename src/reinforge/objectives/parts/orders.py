"""Parts for `objective.order`: each token's phase. These see the whole batch, without gradients."""

from torch import Tensor

from reinforge.objectives.ranges import Share

__all__ = ["unlikely_first"]


def unlikely_first(old_logprob: Tensor, *, probability: Share = 0.5) -> Tensor:
    """Phase 0 for tokens with p_old < `probability`, and 1 for the rest. arXiv:2505.12929"""
    return old_logprob.exp() >= probability
