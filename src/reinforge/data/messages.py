"""A cell as text, messages or tools, in the form that transformers' chat templates take."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from reinforge.config.settings.data import SourceSettings
from reinforge.core.cells import is_empty, structured
from reinforge.core.errors import UserError, suggest
from reinforge.core.records import Message, Prompt
from reinforge.data.columns import is_chat
from reinforge.data.images import text_of_part

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLERS = ("function_call", "tool_call")  # roles whose content is the calls, as JSON
_OTHER_NAMES = {"human": "user"} | dict.fromkeys(("gpt", "model", "bot", *_CALLERS), "assistant")
_OTHER_NAMES |= dict.fromkeys(
    ("observation", "function", "function_response", "tool_response", "ipython"), "tool"
)
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "loss")  # OpenAI's, Axolotl's and ms-swift's
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def as_text_or_chat(cell: Any, what: str, origin: str, settings: SourceSettings) -> Prompt | None:
    """None for an empty cell. `what` names it in messages."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell):
        if isinstance(cell := structured(cell), str):
            raise UserError(f"{origin}: {what} starts as a chat, but is not valid JSON. Fix it.")
    elif isinstance(cell, str) and settings.version > 1 and _SPEAKER.search(cell):
        cell = parsed if is_chat(parsed := structured(cell)) else cell
    if is_empty(cell) or cell == []:
        return None
    if isinstance(cell, str):
        return cell
    if not is_chat(cell):
        raise UserError(
            f"{origin}: {what} is {cell!r:.60}. It must be text, or messages as in "
            '[{"role": "user", "content": "Hello"}].'
        )
    messages = [_message(m, f"{origin}, message {n}", settings) for n, m in enumerate(cell, 1)]
    return _linked(with_one_system(messages)) if settings.version > 1 else messages


def as_reply(cell: Any, what: str, origin: str, settings: SourceSettings) -> Prompt:
    """A reply may also be a number, or one message that is in no list."""
    if isinstance(cell, int | float):
        return str(cell)
    is_written_out = isinstance(cell, str) and settings.version > 1 and _SPEAKER.search(cell)
    if is_written_out and is_chat([one := structured(cell)]) and _role(one) == "assistant":
        cell = one
    reply = as_text_or_chat([cell] if is_chat([cell]) else cell, what, origin, settings) or ""
    refuse_half_characters(reply, what, origin)
    return reply


def as_tools(cell: Any, origin: str) -> list[dict[str, Any]]:
    tools = structured(cell)
    tools = [structured(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    for tool in tools:
        if "name" not in _function_in(tool):
            raise UserError(
                f"{origin}: `tools` must be a list of functions with a name each, or its JSON, and "
                f"holds {tool!r:.60}. Correct the row, or set data.hidden_columns=tools."
            )
    return [{"type": "function", "function": _function_in(tool)} for tool in tools]


def with_one_system(messages: list[Message]) -> list[Message]:
    """Those that open a chat are joined, as many templates read only the first."""
    texts = [m["content"] for m in itertools.takewhile(lambda m: m["role"] == "system", messages)]
    if len(texts) < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages[len(texts) :]]


def refuse_half_characters(content: Any, what: str, origin: str) -> None:
    if not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if _HALF_CHARACTER.search(content):
        raise UserError(f"{origin}: {what} has half of a Unicode character. Remove it.")


def _role(item: Mapping[str, Any]) -> str:
    role = _written_role(item)
    return _OTHER_NAMES.get(role, role)


def _written_role(item: Mapping[str, Any]) -> str:
    return str(item["role" if "role" in item else "from"]).strip().lower()


def _message(item: Any, where: str, settings: SourceSettings) -> Message:
    if not is_chat([item]):
        raise UserError(f'{where}: {item!r:.60} is not a message. Give it "role" and "content".')
    if (role := _role(item)) not in _ROLES:
        raise UserError(f"{where}: the role {role!r} is unknown. {suggest(role, _ROLES)}")
    # Parquet gives every message every key, and chat templates test for a key's presence.
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in item:  # ShareGPT's spelling
        content = item["value"]
        kept = (*_REASONING, *_WEIGHTS, "tool_calls", "name") if settings.version > 1 else ()
        message = {key: message[key] for key in kept if key in message}
    else:
        content = item.get("content")
    if settings.version > 1:
        role = "system" if role == "developer" else role  # most templates would drop it
        content = _take_reasoning_and_calls(message, content, _written_role(item), where)
        _settle_weight(message, role, where)
    if isinstance(content, list):
        texts = [text_of_part(part, settings, where) for part in content]
        content = content if None in texts else "".join(map(str, texts))
    if content is None and message.get("tool_calls"):
        content = ""
    if role == "tool" and isinstance(content, Mapping | list | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise UserError(f"{where}: the content is {content!r:.60}. Make it text.")
    return message | {"role": role, "content": content}


def _take_reasoning_and_calls(message: dict[str, Any], content: Any, role: str, where: str) -> Any:
    """Put them under `reasoning_content` and `tool_calls`, and return the content that is left."""
    thoughts = [message.pop(key) for key in _REASONING if key in message]
    calls = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    content = content.tolist() if hasattr(content, "tolist") else content
    if role in _CALLERS:
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            thoughts, content = [thought[1].strip()], content[thought.end() :]
        calls, content = _TAGGED_CALL.findall(str(content)) or [content], ""
    elif isinstance(content, list):
        parts = [p for p in content if isinstance(p, Mapping) and p.get("type") in _REASONING]
        thoughts += [part.get(part["type"]) or part.get("text") for part in parts]
        content = [part for part in content if part not in parts]
    thoughts = [thought for thought in thoughts if not is_empty(thought)]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise UserError(f"{where}: the reasoning is {thoughts[0]!r:.60}. Make it text.")
    if thoughts:
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(thoughts))
    lists = [structured(each) for each in calls if not is_empty(each)]
    if calls := [call for each in lists for call in (each if isinstance(each, list) else [each])]:
        message["tool_calls"] = [_call(call, where) for call in calls]
    return content


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function_in(call := structured(call))
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_empty(arguments) else structured(arguments)
    if not function.get("name") or not isinstance(arguments, Mapping):
        raise UserError(
            f"{where}: the tool call {call!r:.120} cannot be read. Give it a name, and arguments "
            'that are an object or its JSON, as in {"name": "add", "arguments": {"a": 1}}.'
        )
    wrapped = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **wrapped} if call.get("id") else wrapped


def _function_in(value: Any) -> Mapping[str, Any]:
    """Of a tool or a call, with or without OpenAI's wrapping."""
    if not isinstance(value, Mapping):
        return {}
    if isinstance(function := structured(value.get("function")), Mapping):
        return function
    return {key: item for key, item in value.items() if key != "type"}


def _settle_weight(message: dict[str, Any], role: str, where: str) -> None:
    for key in (key for key in _WEIGHTS if key in message):
        weight = message.pop(key)
        if weight not in (0, 1) or (weight and role != "assistant"):
            raise UserError(
                f"{where}: a message of the {role} has {key} = {weight!r:.60}. Write 0 to leave a "
                "message out of the loss, or 1 to train on one of the assistant's."
            )
        if role == "assistant":
            message["weight"] = int(weight)


def _linked(messages: list[Message]) -> list[Message]:
    """Each call has an id, and each result its call's id and name. Some templates need them."""
    linked, waiting, numbers = [], dict[str, str](), itertools.count()
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [{"id": f"call{next(numbers):05d}"} | call for call in calls]
            message = {**message, "tool_calls": calls}
            waiting = {str(call["id"]): call["function"]["name"] for call in calls}
        elif message["role"] == "tool" and waiting:
            key = str(message.get("tool_call_id", next(iter(waiting))))
            if key in waiting:
                message = {"tool_call_id": key, "name": waiting.pop(key), **message}
        linked.append(message)
    return linked
