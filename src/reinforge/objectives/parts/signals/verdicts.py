"""Signals with which a model judges its own reply. Read them with `at = "end"`."""

from typing import Any

from torch import Tensor

from reinforge.core.errors import UserError
from reinforge.core.protocols import Chunk
from reinforge.objectives.ranges import Positive

__all__ = ["marker_logprob", "verdict_logprobs"]


def marker_logprob(
    chunk: Chunk, tokenizer: Any, *, token: str | None = None, beta: Positive = 0.1
) -> Tensor:
    """beta log p of a token that replies never use; by default the last. arXiv:2510.14943"""
    return beta * chunk.logprobs[:, -1 if token is None else _first_id(tokenizer, token)]


def verdict_logprobs(chunk: Chunk, tokenizer: Any, *, yes: str = "Yes", no: str = "No") -> Tensor:
    """[..., 2]: the log-probabilities of the first tokens of the two words. arXiv:2505.04842"""
    ids = [_first_id(tokenizer, word) for word in (yes, no)]
    if ids[0] == ids[1]:
        raise UserError(
            f"The verdicts {yes!r} and {no!r} start with the same token. Choose other words for "
            "the settings `yes` and `no` of verdict_logprobs."
        )
    return chunk.logprobs[:, ids]


def _first_id(tokenizer: Any, text: str) -> int:
    if not (ids := tokenizer(text, add_special_tokens=False)["input_ids"]):
        raise UserError(f"{text!r} has no tokens, so it cannot be a verdict. Choose a word.")
    return int(ids[0])
