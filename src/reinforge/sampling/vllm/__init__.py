"""Sampling through a vLLM server, over HTTP. vLLM itself is never imported."""

from reinforge.sampling.vllm.factory import open_sampler
from reinforge.sampling.vllm.sampler import VllmSampler

__all__ = ["VllmSampler", "open_sampler"]
