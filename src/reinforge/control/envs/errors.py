"""Turns what goes wrong in an environment into a message that says so."""

import math
from typing import NoReturn

from torch import Tensor

from reinforge.control.protocols import Transitions
from reinforge.control.spaces import Spaces
from reinforge.core.errors import ReinforgeError, UserError


def raise_env_error(error: Exception) -> NoReturn:
    if isinstance(error, ReinforgeError):
        raise error
    raise UserError(
        f"The environment raised {type(error).__name__}: {error}. --debug shows where."
    ) from error


def check_observation(rows: Tensor, spaces: Spaces) -> None:
    if not math.isfinite(rows.sum().item()) and len(bad := (~rows.isfinite()).nonzero()):
        env, column = bad[0].tolist()
        value = rows[env, column].item()
        for field in spaces.observation.fields:
            if column < field.size:
                raise _not_finite(env, f"element {column} of the {field.label}", value)
            column -= field.size


def check_step(step: Transitions, spaces: Spaces) -> None:
    """Refuses values that are not finite. A sum finds out cheaply whether there are any."""
    columns = (step.next_observation, step.reward, *step.info.values())
    if math.isfinite(sum([column.sum().item() for column in columns])):
        return
    if not step.action.isfinite().all():
        raise ReinforgeError(
            "The policy's action is NaN, so learning has diverged. Lower optim.lr, and see that "
            "optim.max_grad_norm and network.normalize are on."
        )
    check_observation(step.next_observation, spaces)
    numbers = {"the reward": step.reward} | {f"info[{k!r}]": v for k, v in step.info.items()}
    for name, values in numbers.items():
        if bad := (~values.isfinite()).nonzero()[:, 0].tolist():
            raise _not_finite(bad[0], name, values[bad[0]].item())


def _not_finite(env: int, what: str, value: float) -> UserError:
    return UserError(
        f"In environment {env}, {what} is {'NaN' if math.isnan(value) else value}. Change the "
        "environment so that it gives finite numbers. Earlier checkpoints are intact."
    )
