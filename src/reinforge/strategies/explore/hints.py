"""Parts for `strategy.explore` that put help into the prompt."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.cells import cell_at
from reinforge.core.concurrency import gather
from reinforge.core.records import Episode, Task
from reinforge.core.seeds import derive_seed
from reinforge.objectives.ranges import Share
from reinforge.rewards.judges import rubric
from reinforge.strategies.explore.guided import (
    HintTemplate,
    all_failed,
    framed,
    hinted,
    reported,
    text_in,
)
from reinforge.strategies.rollouts import Rollouts

__all__ = ["hinted_after_failure", "hinted_replies", "with_graded_checklists"]

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff"  # scripts in which a character is a word here
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


def _with_hint(
    task: Task, _max_tokens: int = 0, *, column: str, strength: float, template: str, **_: Any
) -> Task:
    words = _WORD.findall(text_in(task, column))
    hint = "".join(words[: int(strength * len(words) + 0.5)])
    return framed(task, template, hint=hint) if hint else task


def _moves_replies(*, train_with_hint: bool, **_: Any) -> bool:
    return not train_with_hint


async def _draw(
    task: Task, shown: Task, rollouts: Rollouts, keys: range, strength: float, keep: bool
) -> list[Episode]:
    return await hinted(task, shown, rollouts, keys, 0.0 if shown is task else strength, keep)


@needs(columns=["column"], single_replies=_moves_replies, longest_prompt=_with_hint)
async def hinted_replies(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    column: str = "solution",
    strength: Share = 0.5,
    share: Share = 1.0,
    template: HintTemplate = "{prompt}\n\nHint: {hint}",
    train_with_hint: bool = True,
) -> Result:
    """A `share` of the replies get a hint: the first `strength` of `column`. arXiv:2507.13266

    Without `train_with_hint`, they are trained on as if the prompt had no hint.
    """
    shown = _with_hint(task, column=column, strength=strength, template=template)
    count = math.ceil(share * replies)
    helped, plain = await gather(
        [
            _draw(task, shown, rollouts, range(count), strength, train_with_hint),
            _draw(task, task, rollouts, range(count, replies), 0, True),
        ]
    )
    return reported((await rollouts.grade([*helped, *plain])).episodes)


@needs(columns=["column"], single_replies=_moves_replies, longest_prompt=_with_hint)
async def hinted_after_failure(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    column: str = "hint",
    strength: Share = 1.0,
    template: HintTemplate = "{prompt}\n\nHint: {hint}",
    train_with_hint: bool = False,
    pass_mark: float = 1.0,
) -> Result:
    """If no plain reply passes, as many again are drawn with the hint, into the same group.

    arXiv:2506.13923
    """
    group = await rollouts.grade(await _draw(task, task, rollouts, range(replies), 0, True))
    shown = _with_hint(task, column=column, strength=strength, template=template)
    if shown is task or not all_failed(group, pass_mark):
        return reported(group.episodes)
    keys = range(replies, 2 * replies)
    helped = await rollouts.grade(
        await _draw(task, shown, rollouts, keys, strength, train_with_hint)
    )
    return reported([*group.episodes, *helped.episodes])


def _checklist(task: Task, column: str) -> list[str]:
    origin = f"{task.origin}, column {column!r}"
    criteria = rubric.read_criteria(cell_at(task.columns, column), origin)
    return [c.text if c.weight >= 0 else f"Avoid this: {c.text}" for c in criteria]


def _with_lines(task: Task, lines: Sequence[str], template: str) -> Task:
    return framed(task, template, hint="\n".join(lines)) if lines else task


def _with_checklist(task: Task, _max_tokens: int, *, column: str, template: str, **_: Any) -> Task:
    return _with_lines(task, _checklist(task, column), template)


@needs(columns=["column"], single_replies=_moves_replies, longest_prompt=_with_checklist)
async def with_graded_checklists(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    column: str = "rubric",
    strength: Share = 1.0,
    template: HintTemplate = "{prompt}\n\nA good reply meets these criteria:\n{hint}",
    train_with_hint: bool = False,
) -> Result:
    """Reply i of G is shown a random fraction, strength x (G - i) / (G - 1), of the criteria in the
    rubric in `column`. arXiv:2508.16949
    """
    lines = _checklist(task, column)

    async def reply(index: int) -> Episode:
        count = int(len(lines) * strength * (1 - index / max(replies - 1, 1)) + 0.5)
        rng = random.Random(derive_seed(*rollouts.path, "criteria", index))
        seen = [lines[line] for line in sorted(rng.sample(range(len(lines)), count))]
        shown, keys = _with_lines(task, seen, template), range(index, index + 1)
        return (await _draw(task, shown, rollouts, keys, count / len(lines), train_with_hint))[0]

    return reported((await rollouts.grade(await gather(map(reply, range(replies))))).episodes)
