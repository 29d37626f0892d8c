"""Helpers for sampling a reply with guidance: a hint in its prompt, or a given start."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator

from reinforge.config.parts import Result
from reinforge.core.cells import cell_at
from reinforge.core.concurrency import gather
from reinforge.core.records import Author, Episode, Group, Segment, Task
from reinforge.core.scores import Place, Score
from reinforge.envs.single_turn import read_episode
from reinforge.models.text.demonstrations import demonstration
from reinforge.rewards.metrics import mean
from reinforge.rewards.places import on_tokens
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.splicing import part_of

SOLUTION_TOO_LONG = {
    "demonstrations_too_long": "left out a solution that is too long. Raise rollout.max_tokens."
}


def holding(*names: str) -> AfterValidator:
    """Checks that a template has a place for each of these."""

    def check(template: str) -> str:
        for name in names:
            if template.count(f"{{{name}}}") != 1:
                raise ValueError(f"it must hold {{{name}}} once")
        return template

    return AfterValidator(check)


HintTemplate = Annotated[str, holding("prompt", "hint")]


def passes(episode: Episode, pass_mark: float) -> bool:
    return episode.reward is not None and episode.reward >= pass_mark


def all_failed(group: Group, pass_mark: float) -> bool:
    """A reply that could not be graded has not failed."""
    rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
    return bool(rewards) and max(rewards) < pass_mark


def text_in(task: Task, column: str) -> str:
    """A list, such as the steps of a solution, gives a line for each item."""
    cell = cell_at(task.columns, column)
    return "\n".join(map(_text, cell)) if isinstance(cell, list | tuple) else _text(cell)


def _text(item: Any) -> str:
    return str(item["content"] if isinstance(item, dict) and "content" in item else item)


def framed(task: Task, template: str, **texts: str) -> Task:
    """The task with its prompt, or its last user message, put into the template."""
    places = re.compile("|".join(rf"\{{{name}\}}" for name in texts))
    # One pass, so that braces in the texts stay as they are.
    before, after = (
        places.sub(lambda match: texts[match[0][1:-1]], side) for side in template.split("{prompt}")
    )
    if isinstance(task.prompt, str):
        return replace(task, prompt=before + task.prompt + after)
    messages = list(task.prompt)
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)
    content = messages[last]["content"]
    if isinstance(content, str):
        content = before + content + after
    else:
        content = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
    messages[last] = {**messages[last], "content": content}
    return replace(task, prompt=messages)


async def hinted(
    task: Task,
    shown: Task,
    rollouts: Rollouts,
    keys: Iterable[int | str],
    guidance: float,
    train_with_hint: bool,
) -> list[Episode]:
    """Replies to `shown`, as episodes of `task`: rewards never see the hint."""
    prompt = rollouts.prompt(shown)
    episodes = await gather(rollouts.episode(shown, prompt, key) for key in keys)
    if not train_with_hint:
        plain = rollouts.prompt(task)
        episodes = [rerooted(episode, prompt, plain) for episode in episodes]
    return [replace(episode, task=task, guidance=guidance) for episode in episodes]


def rerooted(episode: Episode, drawn_after: Segment, trained_after: Segment) -> Episode:
    """The same tokens in another context. Their draws still give the sampler's probabilities."""
    moved = {drawn_after: trained_after}
    for segment in (segment for leaf in episode.paths for segment in leaf.path):
        if segment not in moved and segment.parent in moved:
            moved[segment] = replace(segment, parent=moved[segment.parent])
    return replace(episode, paths=tuple(moved.get(leaf, leaf) for leaf in episode.paths))


async def continued(
    task: Task, prompt: Segment, start: Sequence[int], rollouts: Rollouts, key: int | str
) -> Episode:
    """A reply that begins with `start`, which counts towards its length limit."""
    if not start:
        return await rollouts.episode(task, prompt, key)
    given = Segment(tuple(start), Author.DEMONSTRATION, prompt)
    rest = rollouts.using(max_tokens=rollouts.sampling.max_tokens - len(start))
    return read_episode(task, *await rest.turn(given, key), rollouts.chat)


def solution_in(task: Task, column: str, rollouts: Rollouts) -> Episode | None:
    """The column as a whole reply; None if it is longer than a reply may be."""
    episode = demonstration(task, text_in(task, column), rollouts.chat)
    fits = episode.length <= rollouts.sampling.max_tokens
    return replace(episode, guidance=1.0) if fits else None


def with_untrained_start(episode: Episode, length: int) -> Episode:
    """A graded single reply whose first tokens are only context. They must end in its last turn."""
    if not length:
        return episode
    turn, skipped = episode.turns[-1], length - (episode.length - len(episode.turns[-1].ids))
    assert turn.draw is not None and 0 <= skipped < len(turn.ids)
    first = episode.turns[0]
    ids = tuple(token for segment in episode.turns for token in segment.ids)
    context = Segment(ids[:length], Author.START, first.parent)
    draw = part_of(turn.draw, skipped, len(turn.ids))
    if turn.parent and draw.context == hash(turn.parent.path_ids):
        draw = replace(draw, context=hash(context.path_ids))
    return replace(
        episode,
        paths=(Segment(ids[length:], turn.author, context, draw),),
        pieces=episode.pieces[length:],
        scores={label: _after(score, episode, length) for label, score in episode.scores.items()},
        token_rewards=episode.token_rewards and episode.token_rewards[length:],
    )


def _after(score: Score, episode: Episode, length: int) -> Score:
    """With its places as tokens, counted from the end of the start. Those in the start are gone."""
    if episode.token_rewards is None:
        return score
    placed = [
        Score(value, place=Place.token(index - length))
        for index, value in on_tokens(episode, score.placed)
        if index >= length
    ]
    return replace(score, placed=tuple(placed))


def reported(episodes: Iterable[Episode], **more: float | None) -> Result:
    """Graded episodes as a group, with what the policy scored with help and without."""
    group = Group(tuple(episodes))
    drawn = [e for e in group.episodes if any(turn.draw for turn in e.turns)]
    metrics = {
        "guided": mean(e.guidance > 0 for e in group.episodes),
        "guidance": mean(e.guidance for e in drawn if e.guidance),
        "reward_guided": mean(e.reward for e in drawn if e.guidance),
        "reward_unguided": mean(e.reward for e in drawn if not e.guidance),
    }
    return Result(group, metrics | more)
