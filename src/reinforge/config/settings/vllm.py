"""The vLLM servers that sample."""

import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from reinforge.config.settings.base import Strings, Table

_NOT_ARGUMENTS = {
    "--api-key": "the run folder would keep it. Set the variable VLLM_API_KEY",
    "--host": "set cluster.vllm.host",
    "--port": "a free one is chosen for each server",
}


class VllmSettings(Table):
    url: Strings = []
    """Addresses of vLLM servers that already run, one for each sampler. Default: start new ones."""
    command: Annotated[Strings, Field(min_length=1)] = ["vllm"]
    """The vLLM program, which may be in another Python environment. A list is a whole command."""
    args: Strings = []
    """More options for `vllm serve`. They override Reinforge's."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address that a started server listens on. Its control routes have no authentication."""

    @field_validator("url")
    @classmethod
    def _as_roots(cls, urls: list[str]) -> list[str]:
        if not all(re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url) for url in urls):
            raise ValueError("expected an address such as http://host:8000, without a password")
        roots = [url.rstrip("/").removesuffix("/v1") for url in urls]
        if len(set(roots)) < len(roots):
            raise ValueError("each sampler needs a server of its own")
        return roots

    @field_validator("args")
    @classmethod
    def _without_reserved(cls, args: list[str]) -> list[str]:
        for word in args:
            if (option := word.partition("=")[0].replace("_", "-")) in _NOT_ARGUMENTS:
                raise ValueError(f"leave out {option}: {_NOT_ARGUMENTS[option]}")
        return args

    @model_validator(mode="after")
    def _started_or_given(self) -> Self:
        for key, field in type(self).model_fields.items():
            if self.url and key != "url" and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` is for a server that is started. Unset it, or `url`")
        return self
