"""Judging a trained policy: in changed environments, from recorded episodes, and outside Python."""
