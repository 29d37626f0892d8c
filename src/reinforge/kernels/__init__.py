"""Tensor operations that language models and control agents share."""
