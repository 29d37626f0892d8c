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
from reinforge.models.text.reasoning import format_of
from reinforge.models.text.reply_format import after_common

if TYPE_CHECKING:  # it would import transformers, which takes seconds
    from reinforge.models.text.chat import Chat

_interned = functools.cache(int)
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
    weighted: bool = True,
) -> Episode:
    """An episode that trains on the reply's assistant messages; with `history`, the prompt's too.

    A turn that the template rewrites once it is history keeps a path of its own. With `weighted`, a
    message whose `weight` is 0 is only context.
    """
    asked = _messages(task.prompt, "user")
    messages = [*asked, *_messages(reply, "assistant")]
    first = 1 if history else len(asked)
    trained = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
    trained = [index for index in trained if not weighted or messages[index].get("weight") != 0]
    leaves: list[Segment] = []
    for index in trained:
        turn_task = task if index == len(asked) else replace(task, prompt=messages[:index])
        if messages[index].get("reasoning_content"):
            turn_task = _thinking(turn_task, chat)
        context = prompt if prompt and turn_task is task else chat.prompt(turn_task)
        known = leaves[-1].path_ids if leaves and not chat.is_encoder_decoder else None
        if known and context.parent is None and context.ids[: len(known)] == known:
            context = Segment(context.ids[len(known) :], Author.ENVIRONMENT, leaves.pop())
        ids = reply_ids(turn_task, messages[index], chat, close or index != len(messages) - 1)
        leaves.append(Segment(ids, Author.DEMONSTRATION, context))
    episode = with_text(Episode(task, tuple(leaves)), messages[-1].get("content") or "", chat)
    episode = replace(episode, reasoning=messages[-1].get("reasoning_content") or episode.reasoning)
    pieces = tuple(p for turn in episode.turns for p in chat.pieces(turn.ids)) if spelled else ()
    return replace(episode, finish=Finish.STOP if close else Finish.LENGTH, pieces=pieces)


def with_text(episode: Episode, text: str, chat: Chat) -> Episode:
    reading = format_of(text, chat.reasoning_formats).read(text)
    if not reading.answered:  # a given reply may only mention the opening tag
        return replace(episode, completion=text, reasoning="")
    return replace(episode, completion=reading.completion, reasoning=reading.reasoning)


def reply_ids(task: Task, reply: str | Message, chat: Chat, close: bool = True) -> tuple[int, ...]:
    """The ids that follow the task's prompt. With `close`, they end the turn."""
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    if chat.is_templated(task.prompt):
        return _ids_after(*_templated(task, message, chat, close), chat)
    before = "" if chat.is_encoder_decoder else chat.render(task)
    if message.get("tool_calls"):
        raise UserError(
            f"{task.origin}: the reply has a tool call, and no chat template to write it. Use a "
            "chat model, or write the call as text in the message's content."
        )
    thought = message.get("reasoning_content")
    block = chat.reasoning.written(thought, before) if thought else ""
    ids = _ids_after(before, block + message["content"], chat)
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


def _thinking(task: Task, chat: Chat) -> Task:
    """The task with a prompt after which the model may reason. Some templates must be asked."""

    def is_closed(task: Task) -> bool:
        form = chat.reasoning
        return not form.header and chat.render(task).rstrip().endswith(form.closing)

    if not is_closed(task):
        return task
    switches = {"enable_thinking": True, "thinking": True}
    asked = replace(task, template_args={**switches, **chat.template_args, **task.template_args})
    if is_closed(asked):
        raise UserError(
            f"{task.origin}: the reply has reasoning, and the chat template closes the reasoning "
            "block in the prompt. Turn thinking on in model.template_args or the row's template "
            "arguments, or take the reasoning out of the row."
        )
    return asked


def _templated(task: Task, message: Message, chat: Chat, close: bool) -> tuple[str, str]:
    """The prompt's text, and the reply's as the template writes it."""
    before, after = _render(task, [], chat), _render(task, [message], chat)
    content, rest = message.get("content") or "", after[len(before) :]
    thought, calls = message.get("reasoning_content") or "", message.get("tool_calls")
    form, end = chat.reasoning, chat.format.call_end if calls else chat.format.answer_end
    is_whole = all(_bare(part) in _bare(rest) for part in (content, thought))
    if thought or form.is_open(before):
        is_opened = form.is_open(before) or rest.lstrip().startswith(form.opening)
        is_whole = is_whole and is_opened and form.closing in rest
    if close and after.startswith(before) and is_whole:
        return before, _ended(rest, end, chat)
    # The template opens a reply in its own way, or strips reasoning from a finished one.
    _, found, ending = _render(task, _messages(_MARK, "assistant"), chat).rpartition(_MARK)
    if not found:
        raise UserError(
            f"{task.origin}: the model's chat template leaves the assistant's reply out, so there "
            "are no tokens to train on. Correct the template, or set data.chat=false."
        )
    if form.is_open(before):
        content = content.lstrip().removeprefix(form.opening).lstrip()
    if form.closing in content:  # it has its own reasoning
        head, closing, content = content.rpartition(form.closing)
        block = (thought and f"{thought}\n") + head + closing
    elif thought:
        block = form.written(thought, before)
    else:
        block = form.closing if close and form.is_open(before) else ""
    short = replace(task, prompt="a")  # with no history that the reply could change
    start = _render(short, _messages(_MARK, "assistant"), chat).rpartition(_MARK)[0]
    if not calls:
        header = after_common(_render(short, [], chat), start) if form.header else ""
        return before, block + header + content + (_ended(ending, end, chat) if close else "")
    bare = {"role": "assistant", "content": content, "tool_calls": calls}
    body = after_common(start, _render(short, [bare], chat))
    if _bare(content) not in _bare(body):
        raise UserError(
            f"{task.origin}: the model's chat template leaves out the text beside a tool call. "
            "Give the text a message of its own, or remove it."
        )
    if (at := form.closed_at(body)) >= 0:  # an empty block
        body = body[at + len(form.closing) :]
    return before, block + _ended(body, end, chat)


def _ended(text: str, end: str, chat: Chat) -> str:
    """Some templates leave the end of a reply to the next message."""
    return text if chat.stop_ids & {*_encode(text[-200:], chat)} else text + end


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
        raise UserError("The tokenizer has no eos_token, so a reply cannot end. Give it one.")
    return ids if ids[-1:] == (end,) else (*ids, end)


def _shared(ids: Iterable[int]) -> tuple[int, ...]:
    """One object for each id, so that a whole data set takes eight bytes a token."""
    return tuple(map(_interned, ids))


def _messages(text: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _bare(text: str) -> str:
    return "".join(text.split())
