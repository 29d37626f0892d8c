"""The losses on fixed replies. Those on pairs are in objectives/parts/test_preferences.py."""

import torch

from support.plain_loops.core import mean, sg

OTHER_SETTINGS = {
    "reference_weighted_likelihood": [{"clip": 0.1}],
    "clipped_reference_ratio": [{"clip": 0.01}],
}


def negative_log_likelihood(x):
    return -x.logprob


def reference_weighted_likelihood(x, clip=0.9):
    ratio = sum(sg(t.logprob) - t.ref_logprob for t in x.reply)
    weight = torch.as_tensor(ratio, dtype=torch.float64).clamp(-20, 20).exp().item()
    return -x.advantage * min(max(weight, 1 - clip), 1 + clip) * x.logprob


def clipped_reference_ratio(x, clip=0.2):
    ratio = mean([t.logprob - t.ref_logprob for t in x.reply]).clamp(-20, 20).exp()
    return -min(ratio * x.advantage, ratio.clamp(1 - clip, 1 + clip) * x.advantage)
