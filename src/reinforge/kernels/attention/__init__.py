"""Triton kernels for attention, and the masks that they read."""
