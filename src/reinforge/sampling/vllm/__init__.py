"""Sampling through a vLLM server, over HTTP. vLLM itself is never imported."""
