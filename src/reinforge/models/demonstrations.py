"""Replies that were written elsewhere, as episodes.

A prompt has the ids that the sampler would be given, and a reply has ids of its own, so the two
never merge. Replies are found by rendering the chat without and with them: no marker is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from reinforge.core.errors import UserError
from reinforge.core.records import Author, Episode, Finish, Message, Prompt, Segment, Task

if TYPE_CHECKING:  # it would import transformers, which takes seconds
    from reinforge.models.chat import Chat

_MARK = "9a8b7c6d5e4f"  # stands for a reply, to see what a template puts after one


def demonstration(
    task: Task,
    reply: Prompt,
    chat: Chat,
    prompt: Segment | None = None,
    *,
    close: bool = True,
    history: bool = False,
    spelled: bool = True,
) -> Episode:
    """An episode that trains on the reply's assistant messages; with `history`, the prompt's too.

    A turn that the template rewrites once it is history keeps a path of its own.
    """
    asked = _messages(task.prompt, "user")
    messages = [*asked, *_messages(reply, "assistant")]
    first = 1 if history else len(asked)
    trained = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
    leaves: list[Segment] = []
    for index in trained:
        own = task if index == len(asked) else replace(task, prompt=messages[:index])
        context = prompt if prompt and own is task else chat.prompt(own)
        known = leaves[-1].path_ids if leaves and not chat.is_encoder_decoder else None
        if known and context.parent is None and context.ids[: len(known)] == known:
            context = Segment(context.ids[len(known) :], Author.ENVIRONMENT, leaves.pop())
        ids = reply_ids(own, messages[index], chat, close or index != trained[-1])
        leaves.append(Segment(ids, Author.DEMONSTRATION, context))
    episode = with_text(Episode(task, tuple(leaves)), messages[-1]["content"], chat)
    pieces = tuple(p for turn in episode.turns for p in chat.pieces(turn.ids)) if spelled else ()
    return replace(episode, finish=Finish.STOP if close else Finish.LENGTH, pieces=pieces)


def with_text(episode: Episode, text: str, chat: Chat) -> Episode:
    opening, closing = chat.reasoning_tags
    reasoning, closed, rest = text.rpartition(closing)
    reasoning = reasoning.replace(opening, "", 1).strip()
    return replace(episode, completion=rest.lstrip() if closed else text, reasoning=reasoning)


def reply_ids(task: Task, reply: str | Message, chat: Chat, close: bool = True) -> tuple[int, ...]:
    """The ids that follow the task's prompt. With `close`, they end the turn."""
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    if chat.is_templated(task.prompt):
        return _ids_after(*_templated(task, message, chat, close), chat)
    before = "" if chat.is_encoder_decoder else chat.render(task)
    ids = _ids_after(before, message["content"], chat)
    return _closed(ids, chat) if close else ids


def whole_ids(task: Task, reply: Prompt, chat: Chat) -> tuple[int, ...]:
    """Prompt and reply as one text, which is how a reward model is given them."""
    said = _messages(reply, "assistant")
    if chat.is_templated(task.prompt):
        return _encode(_render(task, said, chat), chat)
    return text_ids(chat.render(task) + "".join(message["content"] for message in said), chat)


def text_ids(text: str, chat: Chat) -> tuple[int, ...]:
    """A document, between the model's start and end tokens."""
    return _closed(_shared(chat.tokenizer(text, verbose=False)["input_ids"]), chat)


def after_shared(ids: tuple[int, ...], others: Iterable[Sequence[int]]) -> Segment:
    """A turn of the ids that follow what all the sequences share. The first id is never trained."""
    shared = len(ids) - 1
    for other in others:
        differing = (i for i, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b)
        shared = min(shared, next(differing, len(other)))
    shared = max(shared, 1)
    return Segment(ids[shared:], Author.DEMONSTRATION, Segment(ids[:shared], Author.PROMPT))


def _templated(task: Task, message: Message, chat: Chat, close: bool) -> tuple[str, str]:
    """The prompt's text, and the reply's as the template writes it."""
    before, after = _render(task, [], chat), _render(task, [message], chat)
    content, rest = message["content"], after[len(before) :]
    if close and after.startswith(before) and _bare(content) in _bare(rest):
        return before, rest
    # The template opens a reply in its own way, or strips reasoning from a finished one.
    _, found, ending = _render(task, _messages(_MARK, "assistant"), chat).rpartition(_MARK)
    if not found:
        raise UserError(
            f"{task.origin}: the model's chat template leaves the assistant's reply out, so there "
            "are no tokens to train on. Mend the template, or set data.chat=false."
        )
    if message.get("tool_calls"):
        raise UserError(
            f"{task.origin}: the model's chat template writes this tool call otherwise than it "
            "opens a reply. Write the call as text in the message's content."
        )
    opening, closing = chat.reasoning_tags
    if before.rstrip().endswith(opening):
        content = content.lstrip().removeprefix(opening).lstrip()
        content = closing + content if close and closing not in content else content
    return before, content + ending * close


def _render(task: Task, said: Sequence[Message], chat: Chat) -> str:
    try:
        messages = [*_messages(task.prompt, "user"), *said]
        return chat.template(messages, **task.template_args, add_generation_prompt=not said)
    except (TemplateError, TypeError) as error:
        raise UserError(
            f"{task.origin}: the model's chat template refuses this chat: {error}. Change the "
            "messages, data.system or model.template_args."
        ) from None


def _ids_after(before: str, text: str, chat: Chat) -> tuple[int, ...]:
    """A line break stands in for a prompt whose end would merge with the text.

    Some tokenizers put a space before a text that is encoded alone.
    """
    for context in (before, "\n"):
        known, both = _encode(context, chat), _encode(context + text, chat)
        if both[: len(known)] == known:
            return both[len(known) :]
    return _encode(text, chat)


def _encode(text: str, chat: Chat) -> tuple[int, ...]:
    return _shared(chat.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _closed(ids: tuple[int, ...], chat: Chat) -> tuple[int, ...]:
    end = chat.tokenizer.eos_token_id
    if (end := min(chat.stop_ids, default=None) if end is None else end) is None:
        raise UserError(
            "The model names no end token, so a reply cannot end. Give it an eos_token."
        )
    return ids if ids[-1:] == (end,) else (*ids, end)


def _shared(ids: Iterable[int]) -> tuple[int, ...]:
    """One object for each id, so that a whole data set takes eight bytes a token."""
    return tuple(map(_same, ids))


@functools.cache
def _same(value: int) -> int:
    return value


def _messages(text: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _bare(text: str) -> str:
    return "".join(text.split())
