"""A strategy's parts, loaded from its settings and checked against their slots."""

from dataclasses import dataclass

from reinforge.config.lookup import built_in
from reinforge.config.needs import needs_of
from reinforge.config.parts import Part, load_part
from reinforge.config.settings import PartSpec, StrategySettings
from reinforge.core.errors import UserError
from reinforge.strategies.batch import filters as batch
from reinforge.strategies.batch import interleaving, replay, spread, steering, trackers
from reinforge.strategies.draw import async_queue, drafts, partial_rollouts, together
from reinforge.strategies.explore import (
    demonstrations,
    hints,
    prefixes,
    retries,
    revisions,
    screening,
    tree_search,
    trees,
)
from reinforge.strategies.explore import independent as explore
from reinforge.strategies.tasks import composition, curriculum, difficulty
from reinforge.strategies.tasks import epochs as tasks

BUILT_IN = {
    "tasks": built_in(tasks, curriculum, difficulty, composition),
    "explore": built_in(
        explore, screening, hints, prefixes, retries, revisions, demonstrations, trees, tree_search
    ),
    "draw": built_in(together, drafts, partial_rollouts, async_queue),
    "batch": built_in(batch, spread, trackers, steering, interleaving, replay),
}
_ANYWHERE = ("step", "seed", "memory", "rollouts", "tasks", "group_size")
_AHEAD = ("queue", "explore_ahead", "fresh_count")
_OFFERED = {
    "tasks": (*_ANYWHERE, "state", "count", "shuffle", "weights"),
    # Explorers run side by side, so they cannot hand a state from one to the next.
    "explore": (*_ANYWHERE, "task", "replies"),
    "draw": (*_ANYWHERE, "state", "count", "choose", "explore", *_AHEAD),
    "batch": (*_ANYWHERE, "state", "count", "groups", "drawn", "draw", "sampling", "explorer"),
}


@dataclass(frozen=True)
class Strategy:
    tasks: Part
    explore: Part
    draw: Part
    batch: list[Part]  # in the order in which they run

    @property
    def parts(self) -> list[Part]:
        return [self.tasks, self.explore, self.draw, *self.batch]


def load_strategy(settings: StrategySettings, max_staleness: int = 0) -> Strategy:
    # Every part may read what a batch part remembers, by naming its label.
    offered = {slot: (*names, *settings.batch) for slot, names in _OFFERED.items()}
    for label in settings.batch.keys() & {name for names in _OFFERED.values() for name in names}:
        raise UserError(f"strategy.batch.{label}: that name is taken. Choose another.")
    batch_parts = [
        load_part(f"strategy.batch.{label}", spec, BUILT_IN["batch"], offered["batch"])
        for label, spec in settings.batch.items()
    ]
    if len(first := [part for part in batch_parts if "groups" not in part.inputs]) > 1:
        raise UserError(
            f"{first[0]} and {first[1]} both make the step's first draw, as neither names "
            "`groups`. Remove one."
        )
    explorer = load_part(
        "strategy.explore", settings.explore, BUILT_IN["explore"], offered["explore"]
    )
    for part in batch_parts:
        for name in set(needs_of(part).explorer_settings) - explorer.settings.keys():
            raise UserError(
                f"{part} steers the explorer's `{name}`, and {explorer} has none. Choose another "
                f"explorer, or set {part.key}=none."
            )
    is_default = settings.draw == StrategySettings().draw
    draw = PartSpec(name="async_queue") if max_staleness and is_default else settings.draw
    strategy = Strategy(
        load_part("strategy.tasks", settings.tasks, BUILT_IN["tasks"], offered["tasks"]),
        explorer,
        load_part("strategy.draw", draw, BUILT_IN["draw"], offered["draw"]),
        sorted(batch_parts, key=_place),
    )
    if max_staleness:
        _refuse_synchronous(strategy)
    return strategy


def _refuse_synchronous(strategy: Strategy) -> None:
    if "queue" not in strategy.draw.inputs:
        raise UserError(
            f"{strategy.draw} decides when groups are drawn, and so does cluster.max_staleness. "
            "Set cluster.max_staleness=0, or strategy.draw=async_queue."
        )
    for part in strategy.parts:
        if needs_of(part).synchronous:
            raise UserError(
                f"{part} trains on replies of earlier steps, which would be older than "
                f"cluster.max_staleness allows. Set cluster.max_staleness=0, or {part.key}=none."
            )


def _place(part: Part) -> int:
    """One that makes the first draw goes first, and those that watch all the draws go last."""
    if "groups" not in part.inputs:
        return 0
    return 2 if "drawn" in part.inputs and "draw" not in part.inputs else 1
