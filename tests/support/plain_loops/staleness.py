"""The parts that were made for stale tokens, one token at a time. No product code."""

from support.plain_loops.core import sg, token_ratio

OTHER_SETTINGS = {
    "banded_weight": [{"low": 0.6, "high": 0.4}],
    "length_adaptive_gae": [{"reach": 0.4}],
}


def banded_weight(x, low=0.3, high=5.0):
    r = sg(token_ratio(x))
    return r * x.advantage * x.logprob if 1 - low < r < 1 + high else 0.0


def length_adaptive_gae(x, reach=1.5):
    decay, values = max(1 - 1 / (reach * len(x.reply)), 0), [y.old_value for y in x.reply] + [0]
    return sum(
        decay ** (y.t - x.t) * (y.dense_reward + values[y.t + 1] - values[y.t])
        for y in x.reply[x.t :]
    )
