"""The `instructions` verifier."""

from reinforge.rewards.verifiers.instructions.verifier import instructions

__all__ = ["instructions"]
