"""Playing a policy whose spaces were guessed from a data set, in the real environment."""

import math

from torch import Tensor

from reinforge.control.spaces import Actions, ContinuousActions, DiscreteActions, Spaces
from reinforge.core.errors import UserError

RETRAIN = "The policy's spaces were guessed from its data. Train it again with --env."


def is_compatible(guessed: Spaces, real: Spaces) -> bool:
    """Whether the environment gives every array that the policy reads, and takes its kind of
    action. Values do not show an array's kind, nor the limits of the actions."""
    sizes = {field.path: math.prod(field.shape) for field in real.observation.fields}
    if any(sizes.get(f.path) != math.prod(f.shape) for f in guessed.observation.fields):
        return False
    if isinstance(guessed.action, DiscreteActions):
        return isinstance(real.action, DiscreteActions)
    return isinstance(real.action, ContinuousActions) and real.action.size == guessed.action.size


def translated(action: Tensor, guessed: Actions, real: Actions) -> Tensor:
    """From the agent's units in one space to those in the other."""
    action = real.from_env(chosen := guessed.to_env(action))
    if isinstance(real, DiscreteActions) and (bad := (action < 0) | (action >= real.size)).any():
        raise UserError(
            f"The policy chose action {chosen[bad][0]}, and the environment takes {real}. {RETRAIN}"
        )
    return action
