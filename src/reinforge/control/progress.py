"""How a control run reports its progress: in the user's steps, and not in rollouts."""

from reinforge.config.settings.control import ControlSettings
from reinforge.runs.files import Row
from reinforge.runs.progress import ProgressLabels, number


def progress_labels(settings: ControlSettings) -> ProgressLabels:
    stride, latest = settings.stride, Row()

    def step(row: Row, rollouts: int) -> str:
        if row["reward"] is not None:  # in many rollouts, no episode ends
            latest.update(row)
        parts = [f"step {row['step'] * stride}/{rollouts * stride}"]
        if settings.control.envs:
            parts.append(_outcome(latest.get("reward"), latest.get("cost")))
        return "  ".join([*parts, f"{stride / row['seconds']:,.0f} steps/s"])

    def evaluation(row: Row) -> str:
        outcome = _outcome(row["mean_return"], row.get("mean_cost"))
        return f"evaluated at step {row['step'] * stride}: {outcome}"

    return ProgressLabels(step, evaluation, pause=2.0)


def _outcome(reward: float | None, cost: float | None) -> str:
    return f"return {number(reward)}" + ("" if cost is None else f"  cost {number(cost)}")
