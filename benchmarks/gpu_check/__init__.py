"""Tests and measurements for a GPU machine without network. docs/how-to/gpu-check.md describes them."""
