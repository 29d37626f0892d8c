"""Every signal against a plain loop over the vocabulary, in float64."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from support.marked_parts import marked_parts

from reinforge.config.slots import SLOTS
from reinforge.core.protocols import Attention
from reinforge.objectives.parts.signals.per_token import READERS

OUTSIDE = -1e9  # the logit of a token outside the support that was sampled from
ALL = READERS | SLOTS["objective.signals"].parts


def log_sum_exp(logits):
    top = max(logits).detach()
    return top + sum((z - top).exp() for z in logits).log()


def logprobs(logits):
    total = log_sum_exp(logits)
    return [z - total for z in logits]


def support(x):
    return [z for z in x.logits if z > OUTSIDE / 2]


def ranked(x):
    return sorted(range(len(x.logits)), key=lambda i: -x.logits[i].item())[:32]


def denoised_logprob(x, floor=0.02):
    least = floor * math.exp(max(x.logits).item())
    kept = [z for z in x.logits if math.exp(z.item()) >= least]
    own = x.logits[x.target]
    return own - log_sum_exp(kept) if math.exp(own.item()) >= least else own * 0 - math.inf


LOOPS = {
    "logprob": lambda x: logprobs(x.logits)[x.target],
    "entropy": lambda x: -sum(p.exp() * p for p in logprobs(support(x))),
    "log_normalizer": lambda x: log_sum_exp(x.logits),
    "mean_logprob": lambda x: sum(logprobs(support(x))) / len(support(x)),
    "top_ids": ranked,
    "top_logprobs": lambda x: torch.stack(logprobs(x.logits))[ranked(x)],
    "hidden": lambda x: x.hidden,
    "attention_entropy": lambda x: x.attention.entropy,
    "attention_weights": lambda x: x.attention.weights,
    "attention_distances": lambda x: x.attention.distances,
    "certainty": lambda x, temperature=1.0: (
        1 + max(logprobs([z / temperature for z in x.logits])) / math.log(len(x.logits))
    ),
    "denoised_logprob": denoised_logprob,
    "flattened_logprob": lambda x, power=0.5: logprobs([power * z for z in x.logits])[x.target],
}
OTHER_SETTINGS = [
    ("certainty", {"temperature": 4.0}),
    ("denoised_logprob", {"floor": 0.3}),
    ("flattened_logprob", {"power": 0.1}),
]


def test_every_signal_has_a_loop_or_a_marked_test():
    assert LOOPS.keys() == ALL.keys() - marked_parts()


@pytest.mark.parametrize("vocabulary", [5, 40])
@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in LOOPS), *OTHER_SETTINGS])
def test_the_signal_matches_its_loop(name, settings, vocabulary):
    """Rows: ordinary, nearly flat, nearly certain, on a support of three and on one of one."""
    rng = random.Random(0)
    rows = [[rng.gauss(0, scale) for _ in range(vocabulary)] for scale in (2, 2, 1e-3, 60, 2, 2)]
    for row, size in zip(rows[-2:], (3, 1), strict=True):
        row[size:] = [OUTSIDE - i for i in range(vocabulary - size)]
    targets = [rows[0].index(max(rows[0])), 3, 1, 2, 1, 0]
    logits = torch.tensor(rows, dtype=torch.float64, requires_grad=True)
    hidden, *attention = torch.rand(4, len(rows), 3, generator=torch.Generator().manual_seed(0))
    chunk = SimpleNamespace(
        logits=logits,
        logprobs=logits.log_softmax(-1),
        targets=torch.tensor(targets),
        hidden=hidden,
        attention=Attention(*attention),
    )
    tokens = [
        SimpleNamespace(
            logits=list(logits[t]),
            target=targets[t],
            hidden=hidden[t],
            attention=Attention(*(values[t] for values in attention)),
        )
        for t in range(len(rows))
    ]
    found = ALL[name](chunk, **settings)
    expected = torch.stack([torch.as_tensor(LOOPS[name](x, **settings)) for x in tokens])
    possible = expected > -math.inf
    assert found.isfinite().all() and (found[~possible] < -60).all()
    torch.testing.assert_close(found[possible], expected[possible], rtol=1e-9, atol=1e-9)
    if expected.requires_grad:
        slopes = [torch.autograd.grad(v[possible].sum(), logits)[0] for v in (found, expected)]
        torch.testing.assert_close(*slopes, rtol=1e-9, atol=1e-9)
