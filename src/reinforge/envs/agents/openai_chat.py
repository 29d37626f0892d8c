"""OpenAI's chat format: requests in, completions out."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    StrictBool,
    ValidationError,
)

from reinforge.core.records import ToolCall
from reinforge.models.text.call_syntax import Schema
from reinforge.models.text.chat_template import as_tool_call

Json = dict[str, Any]

MODEL = "policy"  # the name that /models lists; a request may name any
_UNCONSTRAINED = "Replies are sampled freely, so ask for it in the prompt, and check the reply"
_UNBIASED = "Training needs replies that are drawn from the model's own probabilities"
# Fields that are accepted only at their neutral values, with the reason.
_FIXED: dict[str, tuple[list[Any], str]] = {
    "response_format": ([{"type": "text"}], _UNCONSTRAINED),
    "frequency_penalty": ([0], _UNBIASED),
    "presence_penalty": ([0], _UNBIASED),
    "repetition_penalty": ([1], _UNBIASED),
    "logit_bias": ([{}], _UNBIASED),
    "n": ([1], "Send a request for each reply"),
    "top_logprobs": ([0], "Only the sampled tokens' log-probabilities are kept"),
    "modalities": ([["text"]], "Only text is served"),
    "store": ([False], "A completion cannot be fetched again"),
    "functions": ([[]], "Send `tools`"),
    "verbosity": (["medium"], "Ask for it in the prompt"),
}
# These label a request or tune a provider's speed and price. No reply depends on them.
_LABELS = (
    *("model", "user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


@dataclass(eq=False)
class BadRequest(Exception):
    message: str
    code: str = "invalid_request"
    status: int = 400
    param: str | None = None

    @property
    def body(self) -> Json:
        details = {"message": self.message, "param": self.param, "code": self.code}
        return {"error": details | {"type": "invalid_request_error"}}


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is served")
    return "".join(part["text"] for part in content)


def _object(arguments: Any) -> Any:
    return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class _Called(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_object)]


class _Call(BaseModel):
    id: str = ""
    function: _Called


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    tool_calls: Annotated[list[_Call], BeforeValidator(_listed)] = []
    tool_call_id: str | None = None
    name: str | None = None
    function_call: None = None
    audio: None = None

    @property
    def match_key(self) -> tuple[str, list[Any]]:
        """What it must share with a sampled message to be that message."""
        calls = [(call.function.name, call.function.arguments) for call in self.tool_calls]
        return self.content.strip(), calls


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # a call that does not fit the parameters is then no call


class _Tool(BaseModel):
    function: _Function


class _StreamOptions(BaseModel, extra="forbid"):
    include_usage: StrictBool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    messages: list[ChatMessage] = Field(min_length=1)
    tools: Annotated[list[_Tool], BeforeValidator(_listed)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    stream: StrictBool = False
    stream_options: _StreamOptions | None = None
    # The run decides these: with an agent's fixed seed or greedy replies, a group would be alike.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    @property
    def strict(self) -> set[str]:
        return {tool.function.name for tool in self.tools if tool.function.strict}

    @property
    def schemas(self) -> list[Schema]:
        offered = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        empty = {"type": "object", "properties": {}}
        return [Schema(f.name, f.description or "", f.parameters or empty) for f in offered]


def read_request(body: Json) -> ChatRequest:
    """A field is obeyed or refused. A null stands for its default."""
    given = {k: v for k, v in body.items() if v is not None and k not in _LABELS}
    for name, (served, why) in _FIXED.items():
        if name in given and (value := given.pop(name)) not in served:
            raise _refusal(name, f"{json.dumps(value):.80} is not served. {why}.")
    try:
        return ChatRequest.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name, why = ".".join(map(str, first["loc"])), first["msg"]
        if first["type"] == "extra_forbidden":
            why = "This field is not served. Remove it."
        elif name == "tool_choice":
            why = f'A call cannot be forced, so send "auto" or "none". {_UNCONSTRAINED}.'
        raise _refusal(name, why) from None


def _refusal(name: str, why: str) -> BadRequest:
    return BadRequest(f"{name}: {why}", param=name)


def assistant_message(content: str, reasoning: str, calls: Sequence[tuple[str, ToolCall]]) -> Json:
    message: Json = {"role": "assistant", "content": (content or None) if calls else content}
    if calls:
        message["tool_calls"] = [as_tool_call(c.name, json.dumps(c.arguments), k) for k, c in calls]
    return message | ({"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {})


def token_logprobs(pieces: Sequence[str], logprobs: Sequence[float]) -> Json:
    tokens = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in zip(pieces, logprobs, strict=False)  # a stop token has no piece
    ]
    return {"content": tokens, "refusal": None}


def completion(
    number: int, message: Json, cut: bool, read: int, written: int, logprobs: Json | None = None
) -> Json:
    reason = "tool_calls" if message.get("tool_calls") else "length" if cut else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [
            {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reason}
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def stream_chunks(completion: Json, request: ChatRequest) -> Iterator[Json]:
    """The whole turn is sampled first, since its calls can only be parsed then."""
    (choice,) = completion["choices"]
    head = {key: completion[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    whole = {"delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}
    for part in (whole, {"delta": {}, "finish_reason": choice["finish_reason"]}):
        yield head | {"choices": [{"index": 0, **part}]}
    if request.stream_options and request.stream_options.include_usage:
        yield head | {"choices": [], "usage": completion["usage"]}
