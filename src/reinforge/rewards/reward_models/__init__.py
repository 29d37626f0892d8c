"""Rewards from a sequence classifier."""
