"""Statistics of an update that the losses on fixed replies read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reinforge.config.parts import Result
from reinforge.core.records import Episode
from reinforge.objectives.math import masked
from reinforge.objectives.math.groups import SPREAD_FLOOR, Groups
from reinforge.objectives.ranges import Margin

__all__ = [
    "baseline_drift",
    "distinct_correct",
    "length_correlation",
    "outside_decision",
    "uncertain_in_reference",
]


def distinct_correct(correct: Tensor, group: Groups, episodes: Sequence[Episode]) -> Tensor:
    """1 / n for a right reply that its group holds n times, and 0 for a wrong one."""
    keys = [
        (index, *(turn.ids for turn in episode.turns))
        for index, episode in zip(group.index.tolist(), episodes, strict=True)
    ]
    first = {key: row for row, key in enumerate(keys)}
    copies = Groups(torch.tensor([first[key] for key in keys]).unique(return_inverse=True)[1])
    return correct / copies.size


def uncertain_in_reference(ref_entropy: Tensor, *, threshold: Margin = 1.4) -> Result:
    """H_ref > threshold, in nats. arXiv:2605.06241"""
    return Result(ref_entropy > threshold, {"decision_share": ref_entropy > threshold})


def outside_decision(decision: Tensor) -> Tensor:
    """The tokens that the statistic `decision` leaves out."""
    return decision == 0


def baseline_drift(logprob: Tensor, ref_logprob: Tensor, baseline: Tensor, mask: Tensor) -> Result:
    """max(0, the mean over baseline replies of log(p(reply) / p_ref(reply))). arXiv:2402.01306"""
    drift = masked.mean(masked.row_sum(logprob - ref_logprob, mask), baseline).clamp(min=0)
    return Result(drift, {"drift": drift})


def length_correlation(score: Tensor, length: Tensor, mask: Tensor) -> Result:
    """P = |corr(q, length)| - corr(l, length) over the update, for a head's two outputs q and l.

    [episodes, tokens, 3]: episodes x dP/dq, the same for l, and P. From these a loss on any few
    episodes has its exact share of P's gradient. arXiv:2402.07319
    """
    outputs, lengths = score[:, 0].detach().double().requires_grad_(), length - length.mean()
    with torch.enable_grad():
        centered = outputs - outputs.mean(0)
        spreads = centered.norm(dim=0) * lengths.norm()
        quality, verbosity = (centered * lengths).sum(0) / spreads.clamp(min=SPREAD_FLOOR)
        penalty = quality.abs() - verbosity
        (slopes,) = torch.autograd.grad(penalty, outputs)
    slopes = torch.where(spreads > SPREAD_FLOOR, slopes * len(slopes), 0.0)
    table = torch.cat([slopes, penalty.detach().expand(len(slopes), 1)], 1)
    metrics = {"length_correlation": quality, "length_head_correlation": verbosity}
    return Result(table[:, None].expand(-1, mask.shape[1], -1), metrics)
