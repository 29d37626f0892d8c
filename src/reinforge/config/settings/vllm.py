"""The vLLM servers that sample."""

from reinforge.config.settings.base import Strings, Table


class VllmSettings(Table):
    url: Strings = []
    """Servers that are running already. Default: start one for each sampler."""
    command: str = "vllm"
    """The program to start, which may be in another environment."""
    host: str = "127.0.0.1"
    """Where a started server listens. Its control routes have no authentication."""
