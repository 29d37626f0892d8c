"""Credit from a transformer's hidden states and attention."""

import torch
from torch import Tensor

from reinforge.objectives.math import masked
from reinforge.objectives.math.groups import Groups
from reinforge.objectives.ranges import Count, Margin, Positive, Share

__all__ = ["attention_flow", "discriminative", "hidden_influence"]


def hidden_influence(
    advantage: Tensor,
    hidden: Tensor,
    tokens: Tensor,
    top_ids: Tensor,
    top_logprobs: Tensor,
    mask: Tensor,
    correct: Tensor,
    group: Groups,
    *,
    strength: float = 0.1,
) -> Tensor:
    """1[|S| > tau] (1 + strength sign S) A, where S is the token's influence on the right replies.

    S = +-sum over right replies of the mean over their tokens of <e, e'> <h, h'>, with - in a
    wrong reply, and e = onehot - p on the 32 likeliest ids. tau is the mean influence of a right
    reply's tokens on the other right replies. A group with none keeps A. arXiv:2510.03669
    """
    ids = torch.cat([tokens[..., None], top_ids], -1)
    errors = torch.cat([torch.ones_like(top_logprobs[..., :1]), -top_logprobs.exp()], -1)
    advantage = advantage.clone()
    for rows in map(Tensor.tolist, group.rows()):
        right = [row for row in rows if correct[row]]
        if not right or not advantage[rows].any():
            continue
        known, columns = ids[rows].unique(return_inverse=True)
        parts = {
            row: (column[mask[row]], errors[row][mask[row]], hidden[row][mask[row]])
            for row, column in zip(rows, columns, strict=True)
        }
        # The double sum is e' M h, for one matrix M = the sum of e h' / T over the right replies.
        total, on_itself = hidden.new_zeros(len(known), hidden.shape[-1]), {}
        for row in right:
            outer = _outer_mean(*parts[row], len(known))
            total, on_itself[row] = total + outer, _influence(*parts[row], outer)
        scores = {row: _influence(*parts[row], total) for row in rows}
        tau = sum((scores[row] - on_itself[row]).mean() for row in right) / len(right)
        for row, score in scores.items():
            signed = score if correct[row] else -score
            advantage[row, mask[row]] *= (signed.abs() > tau) * (1 + strength * signed.sign())
    return advantage


def _outer_mean(columns: Tensor, errors: Tensor, hidden: Tensor, size: int) -> Tensor:
    matrix = hidden.new_zeros(size, hidden.shape[1])
    for column, error in zip(columns.T, errors.T, strict=True):
        matrix.index_add_(0, column, error[:, None] * hidden)
    return matrix / len(hidden)


def _influence(columns: Tensor, errors: Tensor, hidden: Tensor, matrix: Tensor) -> Tensor:
    direction = torch.nn.functional.embedding_bag(
        columns, matrix, per_sample_weights=errors, mode="sum"
    )
    return (direction * hidden).sum(-1).double()


def discriminative(
    advantage: Tensor,
    hidden: Tensor,
    old_logprob: Tensor,
    mask: Tensor,
    *,
    low: Positive = 0.8,
    high: Positive = 1.2,
    refinements: Count = 1,
) -> Tensor:
    """A w / mean w; w = low + (high - low) a, a = sigmoid((|v - m_other|^2 - |v - m_own|^2) / g).

    v = (1 - p) h. m is the |A|-weighted mean of v on each side of A = 0, refined with weights
    |A| a. g is the std of that side's margins one refinement earlier, and a = 0 where A = 0.
    arXiv:2605.21467
    """
    sides = mask & (advantage > 0), mask & (advantage < 0)
    vectors = [(1 - old_logprob[side].exp())[:, None] * hidden[side] for side in sides]
    score = (advantage != 0).double()
    scales: dict[int, Tensor] = {}
    for _ in range(refinements + 1):
        shares = [(advantage.abs() * score)[side] for side in sides]
        means = [w @ v / w.sum().clamp(min=1e-8) for w, v in zip(shares, vectors, strict=True)]
        for this, other in ((0, 1), (1, 0)):
            if sides[this].any():
                middle, toward = (means[this] + means[other]) / 2, means[this] - means[other]
                margin = 2 * (vectors[this] @ toward - middle @ toward)
                scale = margin.std(correction=0).clamp(min=1e-4)
                score[sides[this]] = torch.sigmoid(margin / scales.get(this, scale))
                scales[this] = scale
    weight = low + (high - low) * score
    return advantage * weight / masked.mean(weight, mask)


def attention_flow(
    advantage: Tensor,
    attention_weights: Tensor,
    attention_distances: Tensor,
    position: Tensor,
    turn_position: Tensor,
    length: Tensor,
    mask: Tensor,
    *,
    answer_tokens: Count = 8,
    top: Share = 0.4,
    boost: Margin = 1.5,
) -> Tensor:
    """boost x A on the `top` share of the last turn's tokens by the flow through them.

    W(i, k) is token k's attention to i. h = 1 on the last `answer_tokens`, and elsewhere
    h(i) = the sum over k of W(i, k) h(k). A unit enters at each token of the context, and a
    share W(i, k) h(k) / h(i) of what reaches i goes on to k, until the answer. arXiv:2606.10646
    """
    start = position - turn_position
    turn = mask & (start == masked.row_max(start, mask))
    answer = turn & (position >= length - answer_tokens)
    # Nodes are [episodes, context + tokens]: the columns before a row's last turn are its context.
    context, width = int(attention_distances.max()), mask.shape[1]
    sources = context + torch.arange(width)[:, None] - attention_distances
    ends = torch.nn.functional.pad(answer, (context, 0))
    is_open = turn[..., None] & ~ends.gather(1, sources.flatten(1)).view_as(sources)
    weights, reach = attention_weights.double() * is_open, ends.double()
    for t in reversed(range(width)):
        weights[:, t] *= reach[:, context + t, None]
        reach.scatter_add_(1, sources[:, t], weights[:, t])
    flow = (~torch.nn.functional.pad(turn, (context, 0))).double()
    for t in range(width):
        shares = weights[:, t] / reach.gather(1, sources[:, t]).clamp(min=1e-300)
        flow[:, context + t] += (flow.gather(1, sources[:, t]) * shares).sum(1)
    # Flows often tie exactly, and rounding error must not pick among them.
    flow = flow[:, context:].round(decimals=9)
    hubs = turn & (flow > 0) & (flow >= masked.row_quantile(flow, turn, 1 - top))
    return torch.where(hubs, boost * advantage, advantage)
