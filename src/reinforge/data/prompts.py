"""From a row to the text or the messages that the model is given."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from reinforge.config.settings.data import SourceSettings
from reinforge.core.errors import UserError, suggest
from reinforge.core.records import Message, Prompt
from reinforge.data.cells import cell_at
from reinforge.data.columns import Columns, is_chat
from reinforge.data.images import text_of_part, with_images
from reinforge.data.template import fill, placeholders

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def build_prompt(
    row: Mapping[str, Any], columns: Columns, settings: SourceSettings, origin: str
) -> tuple[Prompt, str | None]:
    """The prompt, and the assistant's message that ended the row's chat, if one did."""
    prompt: Prompt = ""
    reply = None
    if columns.prompt is not None:
        prompt = _cell_as_prompt(row, columns.prompt, origin)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt, reply = prompt[:-1], prompt[-1]["content"]
    if isinstance(prompt, list):
        asked = [i for i, m in enumerate(prompt) if m["role"] == "user" and m["content"].strip()]
        if not asked:
            raise UserError(f"{origin}: the chat has no user message. Add one, or remove the row.")
        if settings.template is not None:
            last = prompt[asked[-1]]
            text = _filled(settings.template, last["content"], row, columns, origin)
            prompt[asked[-1]] = {**last, "content": text}
    elif settings.template is not None:
        prompt = _filled(settings.template, prompt, row, columns, origin)
    refuse_half_characters(prompt, "the prompt", origin)
    if columns.image is not None:
        prompt = with_images(prompt, row.get(columns.image), settings, origin)
    return _with_system(prompt, settings.system), reply


def refuse_half_characters(content: Prompt, what: str, origin: str) -> None:
    for text in [content] if isinstance(content, str) else [m["content"] for m in content]:
        if _HALF_CHARACTER.search(text):
            raise UserError(f"{origin}: {what} has half of a Unicode character. Remove it.")


def _cell_as_prompt(row: Mapping[str, Any], column: str, origin: str) -> Prompt:
    cell = cell_at(row, column)
    if cell is None and column not in row:
        raise UserError(
            f"{origin}: the row has no {column!r}, only {', '.join(map(repr, row)) or 'nothing'}. "
            "Add the prompt, or remove the row."
        )
    if (prompt := as_text_or_chat(cell, f"the prompt ({column!r})", origin)) is None:
        raise UserError(f"{origin}: the prompt ({column!r}) is empty. Fill it, or remove the row.")
    return prompt


def as_text_or_chat(cell: Any, what: str, origin: str) -> Prompt | None:
    """None for an empty cell. `what` names it in messages."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell):
        cell = _chat_from_text(cell, what, origin)
    if is_empty(cell) or cell == []:
        return None
    if isinstance(cell, str):
        return cell
    if not is_chat(cell):
        raise UserError(
            f"{origin}: {what} is {cell!r:.60}. It must be text, or messages as in "
            '[{"role": "user", "content": "Hello"}].'
        )
    return [_message(item, f"{origin}, message {n}") for n, item in enumerate(cell, 1)]


def _chat_from_text(text: str, what: str, origin: str) -> Any:
    """A chat in a CSV cell is JSON, or Python's spelling where pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise UserError(f"{origin}: {what} starts as a chat, but is not valid JSON. Mend the cell.")


def _message(item: Any, where: str) -> Message:
    if not is_chat([item]):
        raise UserError(f'{where}: {item!r:.60} is not a message. Give it "role" and "content".')
    if "role" not in item:  # ShareGPT's spelling
        item = {"role": item["from"], "content": item["value"]}
    role, content = str(item["role"]).strip().lower(), item.get("content")
    role = _OTHER_NAMES.get(role, role)
    if role not in _ROLES:
        raise UserError(f"{where}: the role {item['role']!r} is unknown. {suggest(role, _ROLES)}")
    if isinstance(content, list) and None not in (texts := list(map(text_of_part, content))):
        content = "".join(map(str, texts))
    if content is None and item.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise UserError(f"{where}: the content is {content!r:.60}. Make it text.")
    # Parquet gives every message every key, and chat templates test for a key's presence.
    extras = {key: value for key, value in item.items() if value is not None}
    return extras | {"role": role, "content": content}


def _filled(template: str, own: str, row: Mapping[str, Any], columns: Columns, origin: str) -> str:
    def text_of(name: str) -> str:
        if name in ("prompt", columns.prompt):
            return own
        cell = cell_at(row, name)
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        if cell is None or cell != cell:
            raise UserError(
                f"{origin}: data.template needs {name!r}, which this row lacks. "
                "Fill it, or remove the row."
            )
        is_nested = isinstance(cell, list | dict)
        return json.dumps(cell, ensure_ascii=False, default=str) if is_nested else str(cell)

    names = placeholders(template, (*columns.names, *columns.offered))
    if not any(text_of(name).strip() for name in names):
        raise UserError(
            f"{origin}: every column that data.template uses is empty. Fill one, or remove the row."
        )
    return fill(template, names, text_of)


def _with_system(prompt: Prompt, system: str | None) -> Prompt:
    if not system:
        return prompt
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if any(message["role"] in ("system", "developer") for message in prompt):
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def is_empty(cell: Any) -> bool:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # pandas keeps a chat as an array
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())
