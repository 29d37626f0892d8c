"""Credit from which tokens the right and the wrong replies of a group contain."""

import functools
import itertools
import math
from collections import Counter

import torch
from torch import Tensor

from reinforge.objectives.math import masked
from reinforge.objectives.math.groups import Groups
from reinforge.objectives.ranges import Count, Share

__all__ = ["key_token_bonus", "shared_segments"]


def key_token_bonus(
    advantage: Tensor,
    tokens: Tensor,
    mask: Tensor,
    truncated: Tensor,
    correct: Tensor,
    group: Groups,
    *,
    scale: float = 2.0,
) -> Tensor:
    """A + scale (sigmoid(D (F + IG) / 2) - 1/2), for each token id in a mixed group.

    F = exp(-2 P) from Fisher's exact test of "contains it" against "right", IG is their mutual
    information, and D is its direction. The end token gets nothing. arXiv:2505.16826
    """
    advantage = advantage.clone()
    for rows in map(Tensor.tolist, group.rows()):
        replies = {row: tokens[row][mask[row]].tolist() for row in rows}
        sides = [[replies[r] for r in rows if correct[r] == side] for side in (True, False)]
        if all(sides):
            keys = _key_scores(*sides)
            for row, reply in replies.items():
                spoken = reply if truncated[row] else reply[:-1]
                bonus = advantage.new_tensor([keys[token] for token in spoken]).sigmoid() - 0.5
                advantage[row, : len(spoken)] += scale * bonus
    return advantage


def _key_scores(right: list[list[int]], wrong: list[list[int]]) -> dict[int, float]:
    counts = [Counter(itertools.chain(*side)) for side in (right, wrong)]
    holders = [Counter(itertools.chain(*map(set, side))) for side in (right, wrong)]
    average = (counts[0].total() + counts[1].total()) / 2

    def frequency(side: Counter[int], token: int) -> float:
        share = side[token] / side.total()
        return 3 * share / (share + 2 * (0.5 + 0.5 * side.total() / average))

    scores = {}
    for token in counts[0].keys() | counts[1].keys():
        a, b = holders[0][token], holders[1][token]
        up, down = frequency(counts[0], token), frequency(counts[1], token)
        direction = math.asin(math.sqrt(a / len(right))) - math.asin(math.sqrt(b / len(wrong)))
        direction += up / (down + 1e-5) - down / (up + 1e-5)
        scores[token] = direction * _association(a, b, len(right), len(wrong))
    return scores


@functools.lru_cache(maxsize=4096)
def _association(a: int, b: int, right: int, wrong: int) -> float:
    """(F + IG) / 2, for a token in `a` of the right replies and `b` of the wrong ones."""
    size, having = right + wrong, a + b
    ways = [math.comb(right, x) * math.comb(wrong, having - x) for x in range(having + 1)]
    as_rare = sum(way for way in ways if way <= ways[a])
    fisher = math.exp(-2 * as_rare / sum(ways)) if as_rare < sum(ways) else 0.0
    cells = [(a, right, having), (b, wrong, having)]
    cells += [(right - a, right, size - having), (wrong - b, wrong, size - having)]
    information = sum(n / size * math.log2(n * size / (row * col)) for n, row, col in cells if n)
    return (fisher + information) / 2


def shared_segments(
    advantage: Tensor,
    tokens: Tensor,
    entropy: Tensor,
    mask: Tensor,
    correct: Tensor,
    group: Groups,
    *,
    quantile: Share = 0.8,
    shortest: Count = 5,
) -> Tensor:
    """Scales A on each run of tokens below the reply's entropy quantile.

    A run of `shortest` or more: by 0 if a reply of the other side contains it, else by the share
    of its own side that does. A shorter run: by 1 / the size of its side. arXiv:2512.00908
    """
    low = mask & (entropy < masked.row_quantile(entropy, mask, quantile))
    factor = torch.ones_like(advantage)
    for rows in map(Tensor.tolist, group.rows()):
        texts = {row: _searchable(tokens[row][mask[row]]) for row in rows}
        for row in rows:
            alike = [texts[r] for r in rows if correct[r] == correct[row]]
            others = [texts[r] for r in rows if correct[r] != correct[row]]
            for run in _runs(low[row]):
                segment = _searchable(tokens[row, run])
                if run.stop - run.start < shortest:
                    factor[row, run] = 1 / len(alike)
                elif any(segment in text for text in others):
                    factor[row, run] = 0
                else:
                    factor[row, run] = sum(segment in text for text in alike) / len(alike)
    return factor * advantage


def _searchable(ids: Tensor) -> str:
    return "".join(f"<{token}>" for token in ids.tolist())


def _runs(flags: Tensor) -> list[slice]:
    edges = torch.nn.functional.pad(flags, (1, 1)).diff().nonzero()[:, 0].tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
