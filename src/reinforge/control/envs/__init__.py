"""Environments of every kind, behind the one protocol `Envs`."""
