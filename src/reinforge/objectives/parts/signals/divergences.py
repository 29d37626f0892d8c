"""Signals that compare whole distributions. An argument after `chunk` names another model."""

from typing import Literal

import torch
from torch import Tensor

from reinforge.core.protocols import Chunk
from reinforge.objectives.ranges import Margin, Positive

__all__ = ["divergence_from_extrapolation", "divergence_from_reference", "divergence_from_teacher"]

Direction = Literal["reverse", "forward"]
_LEAST_STEP = 0.001


def divergence_from_teacher(
    chunk: Chunk, teacher: Chunk, *, direction: Direction = "reverse"
) -> Tensor:
    """Over the vocabulary: KL(p || p_teacher), or forward, KL(p_teacher || p). arXiv:2306.13649"""
    pair = chunk.logprobs, teacher.logprobs
    return _kl(*(pair if direction == "reverse" else pair[::-1]))


def divergence_from_reference(
    chunk: Chunk, reference: Chunk, *, direction: Direction = "reverse"
) -> Tensor:
    """Over the vocabulary: KL(p || p_ref), or forward, KL(p_ref || p)."""
    return divergence_from_teacher(chunk, reference, direction=direction)


def divergence_from_extrapolation(
    chunk: Chunk, dpo: Chunk, reverse_dpo: Chunk, *, beta: Positive = 0.1, reach: Margin = 15.0
) -> Tensor:
    """(beta / a) KL(p || softmax(z + a (z - z'))), with a = reach x sum |q - q'| + 0.001.

    z and q are a DPO model's logits and probabilities; z' and q' are those of one that was trained
    on the reversed preferences. arXiv:2503.02832
    """
    gap = (dpo.logprobs.exp() - reverse_dpo.logprobs.exp()).abs().sum(-1, keepdim=True)
    step = reach * gap + _LEAST_STEP
    teacher = (dpo.logits + step * (dpo.logits - reverse_dpo.logits)).log_softmax(-1)
    return beta / step[:, 0] * _kl(chunk.logprobs, teacher)


def _kl(logp: Tensor, logq: Tensor) -> Tensor:
    return torch.linalg.vecdot(logp.exp(), logp - logq)
