"""Parts for `dense_reward`: from a reward model's score to a reward for each token of the reply.

They change what the objective sees, and never the raw reward.
"""

from itertools import pairwise

from reinforge.rewards.shapers import Share

__all__ = ["attention_shares", "prefix_differences"]


def prefix_differences(
    score: float, prefix_scores: list[float], *, share: Share = 1.0
) -> list[float]:
    """share (S_t - S_(t-1)), and the rest of the score at the end. arXiv:2411.08302

    S_t is the score of the text up to token t, and S_0 the prompt's.
    """
    rewards = [share * (after - before) for before, after in pairwise(prefix_scores)]
    return [*rewards[:-1], rewards[-1] + (1 - share) * score]


def attention_shares(score: float, attention: list[float], *, share: Share = 0.5) -> list[float]:
    """share x score x a_t, and the rest of the score at the end. arXiv:2402.00782

    a is the last layer's attention from the scored token: the mean over heads, summing to 1.
    """
    total = sum(attention)
    rewards = [share * score * (a / total if total else 1 / len(attention)) for a in attention]
    return [*rewards[:-1], rewards[-1] + (1 - share) * score]
