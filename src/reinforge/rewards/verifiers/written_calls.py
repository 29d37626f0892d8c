"""Tool calls as data sets and models write them: JSON, Python, or a model family's syntax."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from reinforge.core.records import CallStatus, ToolCall
from reinforge.models.text.call_syntax import KNOWN_SYNTAXES
from reinforge.rewards.verifiers.replies import last_block

_LONGEST = 100_000  # characters
_PYTHON_CALL = re.compile(r"\[?\s*[\w.]+\(")
_PROBLEMS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Unreadable(Exception):
    """There are calls, and they cannot be read."""


def calls_in(value: Any) -> list[ToolCall]:
    """From text, a table or a list of them. Prose has none."""
    try:
        return _from_text(value) if isinstance(value, str) else _from_data(value)
    except _PROBLEMS as error:
        raise Unreadable(f"{error!s:.120}") from None


def _from_text(text: str) -> list[ToolCall]:
    if len(text) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST} characters")
    readings = [calls for syntax in KNOWN_SYNTAXES if (calls := syntax.read(text, ())[1])]
    for calls in readings:
        if all(call.status is not CallStatus.MALFORMED for call in calls):
            try:  # a JSON call may quote another syntax in an argument
                return _from_common_form(text) or calls
            except _PROBLEMS:
                return calls
    calls = _from_common_form(text)
    if readings and not calls:
        raise ValueError(next(call.result for call in readings[0] if call.result))
    return calls


def _from_common_form(text: str) -> list[ToolCall]:
    if blocks := text.split("<tool_call>")[1:]:
        return [call for block in blocks for call in _from_code(block.partition("</tool_call>")[0])]
    code = last_block(text, ("json", "python"))
    return _from_code(code) if code.startswith(("[", "{")) or _PYTHON_CALL.match(code) else []


def _from_code(code: str) -> list[ToolCall]:
    if _PYTHON_CALL.match(code := code.strip()):
        body = ast.parse(code, mode="eval").body
        return [_from_python(node) for node in getattr(body, "elts", [body])]
    calls, decoder = list[ToolCall](), json.JSONDecoder()
    while True:  # one value after another
        value, end = decoder.raw_decode(code)
        calls += _from_data(value)
        if not (code := code[end:].lstrip()):
            return calls


def _from_python(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
        raise ValueError("a call must name its arguments")
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
    return ToolCall(ast.unparse(node.func), arguments)


def _from_data(value: Any) -> list[ToolCall]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [call for item in value for call in _from_data(item)]
    if isinstance(value, str):
        return _from_code(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"{value!r:.40} is no call")
    if (inner := value.get("tool_calls", value.get("function"))) is not None:  # OpenAI's layouts
        return _from_data(inner)
    arguments = value.get("arguments", value.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(value.get("name"), str) or not isinstance(arguments, Mapping):
        raise ValueError("a call needs a `name`, and a table of `arguments`")
    return [ToolCall(value["name"], arguments)]
