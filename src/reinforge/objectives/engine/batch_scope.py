"""The scope that sees a whole batch, without gradients."""

import torch
from torch import Tensor

from reinforge.config.schedules import value_at
from reinforge.core.errors import UserError
from reinforge.objectives.engine.part_caller import PartCaller
from reinforge.objectives.engine.pipeline import Pipeline, TermPlacement
from reinforge.objectives.frame import Frame
from reinforge.objectives.math import masked


def per_batch(pipeline: Pipeline, frame: Frame, call: PartCaller) -> Frame:
    """The frame with its rewards less any penalties, its targets and its advantage."""
    scope = at_draw(frame)
    is_read = bool(pipeline.inputs & {"token_reward", "dense_reward"})
    placed = scope["token_reward"] * (not is_read)  # added here if no part reads them

    def penalty(placement: TermPlacement) -> Tensor:
        total = torch.zeros_like(scope["mask"], dtype=torch.float64)
        for term in (term for term in pipeline.penalties if term.placement == placement):
            value = call(term.part, scope)
            call.record({term.label: value}, scope["mask"])
            total = total + value_at(term.weight, call.step) * value
        return total

    found: dict[str, Tensor] = {}
    if pipeline.needs_reward:
        cost = penalty("reward") - (0 if pipeline.advantage else placed)
        found["reward"] = scope["reward"] - cost.sum(1, keepdim=True)
        if "dense_reward" in pipeline.inputs:
            found["dense_reward"] = _dense_reward(scope) - cost
    for label, part in pipeline.targets.items():
        found[label] = call.statistic(part, scope.having(**found))
    frame, scope = frame.having(**found), scope.having(**found)
    if not pipeline.advantage:
        return frame
    for part in (pipeline.advantage, *pipeline.credit):
        advantage = call(part, scope)
        if part is pipeline.advantage:
            advantage = advantage - masked.to_go(penalty("advantage"))
        if not advantage.isfinite().all():
            raise UserError(f"{part} gave an advantage that is not finite. Does it divide by 0?")
        scope = scope.having(advantage=advantage)
    return frame.having(advantage=advantage + placed)


def at_draw(frame: Frame) -> Frame:
    """Before any update, the policy's signals are the old policy's."""
    old = {k: v for k, v in frame.values.items() if k.startswith("old_")}
    return frame.having(**{name.removeprefix("old_"): value for name, value in old.items()})


def _dense_reward(frame: Frame) -> Tensor:
    """Each reward at the token that earned it: a turn's at the turn's end, the rest at the last."""
    turns, placed = frame["turns"], frame["token_reward"]
    return placed + turns.end * turns.rewards(frame["reward"], frame["turn_reward"], 0 * placed)
