"""The `math` verifier."""

from reinforge.rewards.verifiers.math.verifier import math

__all__ = ["math"]
