"""The model behind a judge or a simulator: on a server if it has a `url`, and else local."""

import threading
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import Field

from reinforge.config.settings.base import Count, Positive
from reinforge.core.errors import UserError
from reinforge.rewards.judges.questions import Answer, Backend, NoVerdict, Question

_FOR_SERVERS = ("api_key_env", "concurrency", "timeout", "retries", "request")
_FOR_LOCAL = ("device", "trust_remote_code")
_PROBE_RETRIES = 2


@dataclass(kw_only=True)
class BackendSettings:
    model: str  # the server's name for it; without `url`, a Hugging Face name or folder
    url: str | None = None
    max_tokens: Count | None = None  # None: 1,024, and more for an answer that is cut off there
    temperature: Annotated[float, Field(ge=0)] = 0.0
    api_key_env: str | None = None
    concurrency: Count = 8
    timeout: Positive = 120.0
    retries: Annotated[int, Field(ge=0)] = 5
    request: dict[str, Any] | None = None  # further fields of each request
    device: str = "auto"
    trust_remote_code: bool = False


def refuse_unused(key: str, settings: BackendSettings) -> None:
    defaults = {field.name: field.default for field in fields(settings)}
    for name in _FOR_LOCAL if settings.url else _FOR_SERVERS:
        if getattr(settings, name) != defaults[name]:
            kind = "a local model" if settings.url else "a server"
            raise UserError(f"{key}.{name} is for {kind}. Remove it, or change {key}.url.")


def open_backend(key: str, settings: BackendSettings) -> Backend:
    if settings.url:
        return _server(key, settings, settings.retries)
    from reinforge.rewards.judges.backends.local_model import LocalJudge  # imports torch

    return LocalJudge(key, settings.model, settings.device, settings.trust_remote_code)


def probe(key: str, settings: BackendSettings, question: Question, stop: threading.Event) -> Answer:
    """The server's answer, with few retries, so that a mistake shows before any work."""
    with closing(_server(key, settings, min(settings.retries, _PROBE_RETRIES))) as server:
        try:
            return server.answer(question, stop)
        except NoVerdict as error:
            remedy = f"Check the server, {key}.url and {key}.model."
            raise UserError(f"{key}: {error}. {remedy}") from None


def _server(key: str, settings: BackendSettings, retries: int) -> Backend:
    from reinforge.rewards.judges.backends.endpoint import Endpoint  # httpx is slow to import

    return Endpoint(key, settings, retries)
