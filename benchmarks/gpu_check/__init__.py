"""Tests and measurements for a GPU machine without network. See docs/how-to/gpu-check.md."""
