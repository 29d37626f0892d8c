"""The `sql` verifier."""

from reinforge.rewards.verifiers.sql.verifier import sql

__all__ = ["sql"]
