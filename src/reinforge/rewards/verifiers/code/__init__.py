"""The `code` verifier."""

from reinforge.rewards.verifiers.code.verifier import code

__all__ = ["code"]
