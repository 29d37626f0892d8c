"""Checking that prompts leave room for their replies. A prompt is never shortened."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

from reinforge.config.settings import Settings
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.models.text.chat import Chat

_ALWAYS_MEASURED = 256  # of the longest texts, for the memory plan
_SLICE = 100_000  # characters
log = logging.getLogger("reinforge")


def is_far_too_long(text: str, limit: float | None, chat: Chat) -> bool:
    """Whether a long text's start alone has twice `limit` tokens.

    Tokenising takes over 100 bytes for each character, so the text goes in slices.
    """
    if limit is None or len(text) <= max(_SLICE, limit):
        return False
    slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
    counts = (len(chat.tokenizer(part, verbose=False)["input_ids"]) for part in slices)
    return any(count > 2 * limit for count in itertools.accumulate(counts))


def warn_of_unlisted_tools(tasks: Sequence[Task], chat: Chat) -> None:
    task = next((task for task in tasks if task.template_args.get("tools")), None)
    if task is None:
        return
    others = {key: value for key, value in task.template_args.items() if key != "tools"}
    if chat.render(task) == chat.render(replace(task, template_args=others)):
        log.warning(
            "%s has tools, and this model's chat template has no place for them, so the model is "
            "not shown them. Choose a model that calls tools, or put {tools} in data.template.",
            task.origin,
        )


def fit_prompts(
    tasks: Sequence[Task], chat: Chat, context: int | None, settings: Settings
) -> tuple[list[Task], int]:
    """The tasks that fit the context, and the tokens in the longest one's prompt."""
    reply = settings.rollout.max_tokens
    if context and reply >= context:
        raise UserError(
            f"rollout.max_tokens = {reply} leaves no room for a prompt in the model's context of "
            f"{context} tokens. Lower it."
        )
    room = context - reply if context else float("inf")
    warn_of_unlisted_tools(tasks, chat)
    # A token is at least a byte, so only long texts need tokenising.
    frame = len(chat.render(Task("", "x", origin=tasks[0].origin)).encode()) + 2
    sizes = [
        len(task.prompt.encode()) + frame
        if isinstance(task.prompt, str) and not task.template_args
        else len(chat.render(task).encode()) + 2
        for task in tasks
    ]
    sizes = [size + chat.image_tokens(task) for size, task in zip(sizes, tasks, strict=True)]
    by_size = sorted(range(len(tasks)), key=lambda index: -sizes[index])
    lengths, overlong = list[int](), dict[int, str]()
    for index in by_size:
        if len(lengths) >= _ALWAYS_MEASURED and sizes[index] <= room:
            break
        if sizes[index] > _SLICE and is_far_too_long(text := chat.render(tasks[index]), room, chat):
            overlong[index] = f"{len(text):,} characters"
        elif (length := len(chat.encode(tasks[index]))) > room:
            overlong[index] = f"{length} tokens"
        else:
            lengths.append(length)
    if overlong:
        first = min(overlong)
        problem = (
            f"{tasks[first].origin}: the prompt has {overlong[first]}, and the model's "
            f"context of {context} leaves {room} beside rollout.max_tokens = {reply}. "
            f"{len(overlong)} of {len(tasks)} prompts are too long"
        )
        if not lengths:
            raise UserError(f"{problem}. Shorten them, or lower rollout.max_tokens.")
        if settings.data.overlong == "refuse":
            raise UserError(
                f"{problem}. Shorten them, lower rollout.max_tokens, or set data.overlong=drop."
            )
        log.warning("%s, and are dropped.", problem)
    return [task for index, task in enumerate(tasks) if index not in overlong], max(lengths)
