"""Tensor functions that parts share."""
