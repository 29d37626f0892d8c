"""The `instructions` verifier."""
