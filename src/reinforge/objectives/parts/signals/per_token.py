"""Per-token values that a part can ask of a model, by naming them as arguments.

`NAME` is the policy's value now, `old_NAME` its value when the batch was drawn, and `ref_NAME`
the reference model's; any other model's has its label in front. Those in `__all__` have
settings, and get a label in `objective.signals`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from reinforge.config.part_info import info_of, needs
from reinforge.core.protocols import Chunk, Signal
from reinforge.objectives.ranges import Positive, Share

__all__ = ["certainty", "denoised_logprob", "flattened_logprob"]

Reader = Callable[[Chunk], Tensor]
TOP = 32
_IMPOSSIBLE = -1e8  # logits below this are outside the support that was sampled from


def logprob(chunk: Chunk) -> Tensor:
    """The log-probability of the token."""
    return _at_target(chunk.logprobs, chunk)


def entropy(chunk: Chunk) -> Tensor:
    """The entropy of the distribution that it came from."""
    return -torch.linalg.vecdot(chunk.logits.softmax(-1), chunk.logprobs)


def log_normalizer(chunk: Chunk) -> Tensor:
    """The logsumexp of the logits."""
    return _at_target(chunk.logits, chunk) - logprob(chunk)


def mean_logprob(chunk: Chunk) -> Tensor:
    """The mean log-probability over the vocabulary, or over the support that was sampled from."""
    possible = chunk.logits > _IMPOSSIBLE
    return torch.where(possible, chunk.logprobs, 0.0).sum(-1) / possible.sum(-1)


def top_ids(chunk: Chunk) -> Tensor:
    """[episodes, tokens, 32]: the likeliest ids, in order."""
    return chunk.logits.topk(min(TOP, chunk.logits.shape[1])).indices


def top_logprobs(chunk: Chunk) -> Tensor:
    """[episodes, tokens, 32]: their log-probabilities."""
    return chunk.logprobs.gather(1, top_ids(chunk))


def hidden(chunk: Chunk) -> Tensor:
    """[episodes, tokens, width]: the last hidden state, from which the token was predicted."""
    return chunk.hidden.to(torch.promote_types(chunk.hidden.dtype, torch.float32))


@needs(attention=True)
def attention_entropy(chunk: Chunk) -> Tensor:
    """The entropy of the attention that predicted the token: the mean over heads and layers."""
    return chunk.attention.entropy


@needs(attention=True)
def attention_weights(chunk: Chunk) -> Tensor:
    """[episodes, tokens, 32]: the largest weights of that attention, averaged likewise."""
    return chunk.attention.weights


@needs(attention=True)
def attention_distances(chunk: Chunk) -> Tensor:
    """[episodes, tokens, 32]: how many tokens back each of those looked, from 1."""
    return chunk.attention.distances


def certainty(chunk: Chunk, *, temperature: Positive = 1.0) -> Tensor:
    """1 + log(max p) / log |V|, at this temperature: 0 when uniform, 1 when sure."""
    top = (chunk.logits / temperature).log_softmax(-1).amax(-1)
    return 1 + top / math.log(chunk.logits.shape[1])


def denoised_logprob(chunk: Chunk, *, floor: Share = 0.02) -> Tensor:
    """log q, where q drops tokens below `floor` x the largest probability, and is renormalised.

    A dropped token gets log 1e-30.
    """
    probs = chunk.logits.softmax(-1)
    kept = probs * (probs >= floor * probs.amax(-1, keepdim=True))
    return (_at_target(kept, chunk) / kept.sum(-1)).clamp(min=1e-30).log()


def flattened_logprob(chunk: Chunk, *, power: Positive = 0.5) -> Tensor:
    """log q, where q is proportional to p^power."""
    return _at_target((chunk.logits * power).log_softmax(-1), chunk)


def _at_target(table: Tensor, chunk: Chunk) -> Tensor:
    return table.gather(1, chunk.targets[:, None])[:, 0]


READERS: dict[str, Reader] = {
    read.__name__: read
    for read in (
        logprob, entropy, log_normalizer, mean_logprob, top_ids, top_logprobs, hidden,
        attention_entropy, attention_weights, attention_distances,
    )
}  # fmt: skip
SIGNALS = {  # the policy's, to ask of a learner directly
    name: Signal(read, attention=info_of(read).attention) for name, read in READERS.items()
}
