"""Parts for `offline.prepare`: from all the examples to those that are trained on.

Each group holds one prompt's replies. What a part puts in `shaped` is the objective's `reward`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from reinforge.config.settings.base import Count, Positive
from reinforge.core.errors import UserError
from reinforge.core.records import Episode, Group, Role, Task
from reinforge.objectives.parts.contexts import followed_by
from reinforge.objectives.ranges import Margin

__all__ = [
    "above_prompt_value",
    "best_replies",
    "length_harmonized",
    "marked_by_return",
    "standardized_in_group",
    "with_mismatched_replies",
]

if TYPE_CHECKING:
    from reinforge.models.text.chat import Chat


def best_replies(
    groups: list[Group], *, at_least: float | None = None, most: Count | None = None
) -> list[Group]:
    """Each prompt's distinct replies with its highest reward, if that reaches `at_least`.

    By default it must beat the lowest reward in the data, or 0 where all are the same.
    """
    rewards = _rewards(*groups)
    floor = min(rewards) if len(set(rewards)) > 1 else 0.0
    kept = []
    for group in groups:
        best = max(_rewards(group))
        if best > floor if at_least is None else best >= at_least:
            tops = (episode for episode in group.episodes if episode.reward == best)
            distinct = {tuple(turn.ids for turn in e.turns): e for e in tops}
            kept.append(Group(tuple(distinct.values())[:most]))
    return kept


def marked_by_return(
    groups: list[Group],
    chat: Chat,
    *,
    levels: Annotated[int, Field(ge=2)] = 2,
    mark: str = "\n\nquality: {} below the best",
) -> list[Group]:
    """The data's range of rewards is cut into `levels`. Below the top one, `mark` ends the prompt.

    arXiv:2403.04642
    """
    lowest, highest = min(_rewards(*groups)), max(_rewards(*groups))

    def marked(episode: Episode) -> Episode:
        shortfall = (highest - _reward(episode)) / ((highest - lowest) or 1)
        if not (level := min(int(shortfall * levels), levels - 1)):
            return episode
        prompt = followed_by(episode.task.prompt, mark.replace("{}", str(level)))
        return _under(episode, replace(episode.task, prompt=prompt), chat)

    return [Group(tuple(map(marked, group.episodes))) for group in groups]


def above_prompt_value(
    groups: list[Group], *, column: str = "value", priority: bool = True
) -> list[Group]:
    """Keep replies with A = R - V > 0. With `priority`, each also weighs A / (the mean of A).

    V is the row's `column`; else the prompt's mean reward, or for a lone reply the data's.
    arXiv:2305.14718
    """
    overall, kept = fmean(_rewards(*groups)), list[list[Episode]]()
    for group in groups:
        value = group.episodes[0].task.columns.get(column)
        if value in (None, ""):
            value = fmean(_rewards(group)) if len(group.episodes) > 1 else overall
        gains = [(e, _reward(e) - float(value)) for e in group.episodes]
        kept.append([replace(e, shaped=gain) for e, gain in gains if gain > 1e-9])
    advantages = [e.shaped or 0 for episodes in kept for e in episodes]
    if priority and advantages:
        usual = fmean(advantages)
        kept = [[replace(e, shaped=(e.shaped or 0) ** 2 / usual) for e in row] for row in kept]
    return [Group(tuple(episodes)) for episodes in kept]


def length_harmonized(
    groups: list[Group], *, accuracy: Margin = 5.0, low: float = -2.0, high: float = 4.0
) -> list[Group]:
    """clip(mean length / length - 1 + accuracy (R - mean R), low, high), with means by prompt.

    That is then standardised over the data. arXiv:2501.12570
    """
    values = {}
    for group in groups:
        length, reward = fmean(e.length for e in group.episodes), fmean(_rewards(group))
        for episode in group.episodes:
            value = length / episode.length - 1 + accuracy * (_reward(episode) - reward)
            values[episode] = min(max(value, low), high)
    mean, spread = fmean(values.values()), pstdev(values.values())
    return [
        Group(tuple(replace(e, shaped=(values[e] - mean) / spread) for e in group.episodes))
        for group in (groups if spread else ())
    ]


def standardized_in_group(groups: list[Group], *, limit: Positive = 2.5) -> list[Group]:
    """clip((R - mean) / std, -limit, limit) by prompt. Prompts with equal rewards are dropped."""
    kept = []
    for group in filter(lambda group: group.has_spread, groups):
        mean, spread = fmean(_rewards(group)), pstdev(_rewards(group))
        scores = (max(-limit, min((_reward(e) - mean) / spread, limit)) for e in group.episodes)
        pairs = zip(group.episodes, scores, strict=True)
        kept.append(Group(tuple(replace(e, shaped=score) for e, score in pairs)))
    return kept


def with_mismatched_replies(groups: list[Group]) -> list[Group]:
    """Each prompt also gets a reply to the prompt before it, as a baseline. arXiv:2402.01306"""
    mismatched = []
    for index, group in enumerate(groups):
        first, others = group.episodes[0], groups[index - 1].episodes
        other = others[index % len(others)]
        turn = replace(other.turns[0], parent=first.turns[0].parent, draw=None)
        baseline = replace(other, task=first.task, paths=(turn,), role=Role.BASELINE)
        mismatched.append(Group((*group.episodes, baseline)))
    return mismatched


def _under(episode: Episode, task: Task, chat: Chat) -> Episode:
    """The same turns after another prompt."""
    if len(episode.paths) > 1:
        raise UserError(f"{task.origin}: the reply rewrites its history, so it cannot be marked.")
    leaf = chat.prompt(task)
    for segment in episode.paths[0].path[1:]:
        leaf = replace(segment, parent=leaf)
    return replace(episode, paths=(leaf,))


def _reward(episode: Episode) -> float:
    if episode.reward is None or not math.isfinite(episode.reward):
        raise UserError(
            "offline.prepare needs a score for each reply. Set offline.examples=scored."
        )
    return episode.reward


def _rewards(*groups: Group) -> list[float]:
    return [_reward(episode) for group in groups for episode in group.episodes]
