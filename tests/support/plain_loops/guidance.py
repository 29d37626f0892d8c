"""The parts for guidance and for flow matching, one token at a time."""

from support.plain_loops.core import bound, clamp, d, exp, mean, sg

OTHER_SETTINGS = {
    "amplified_positives": [{"factor": 1.5}],
    "mixture_weight": [{"uniform": 0.1}, {"focus": 2.0}],
    "trajectory_balance": [{"beta": 2.0}, {"margin": 0.5}],
    "anchored_balance": [{"beta": 0.5}],
}
REPLY_INPUTS = {
    "log_z": lambda rng, x: rng.gauss(0, 1),
    "expected_reward": lambda rng, x: rng.random(),
}


def amplified_positives(x, factor=3.0):
    if x.correct:
        return 1.0
    centered = x.reward - mean(y.reward for y in x.group)
    return centered * factor if centered > 0 else centered


def given_tokens(x):
    return 0.0 if x.sampled else 1.0


def sampled_only(x):
    return 1.0 if x.sampled else 0.0


def mixture_weight(x, uniform=1e-5, focus=0.5):
    if x.sampled:
        return 1.0
    p, p_old = exp(x.logprob), exp(x.old_logprob)
    author = 0.5 * p_old + 0.5 * uniform
    papers_ratio = 2 * p / (author + p_old)
    return papers_ratio / (p / p_old) * max(1 - p, 0) ** focus


def trajectory_balance(x, beta=15.0, margin=0.2):
    weight = clamp(exp(bound(sum(sg(d(y)) for y in x.reply))), 1 - margin, 1 + margin)
    policy, reference = mean(y.logprob for y in x.reply), mean(y.ref_logprob for y in x.reply)
    return weight * (x.log_z + policy - reference - beta * mean(y.advantage for y in x.reply)) ** 2


def anchored_balance(x, beta=0.05):
    drift = sum((y.logprob - y.sampler_logprob) * y.sampled for y in x.reply)
    return (x.expected_reward / beta + drift - x.reward / beta) ** 2 * beta / 2
