"""TensorBoard, Weights & Biases and MLflow, behind one interface."""

import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class TrackerStart:
    folder: Path  # the tracker's own, inside the run folder
    project: str
    name: str
    settings: Mapping[str, Any]  # by dotted key
    step: int  # the last that counts; what an earlier process sent after it is void
    previous_id: str | None  # the tracker's `id` in an earlier process


class Tracker(Protocol):
    id: str

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, start: TrackerStart) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.id, self._writer = "events", EventFileWriter(str(start.folder))
        if start.previous_id:  # makes TensorBoard forget the steps that will be taken again
            self._add(start.step + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(step, summary={"value": scalars})
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))


class WeightsAndBiases:
    def __init__(self, start: TrackerStart) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.id = start.previous_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=start.project,
            name=start.name,
            id=self.id,
            resume="allow" if start.previous_id else None,
            dir=start.folder,
            config=dict(start.settings),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, login_timeout=10),
        )
        # Its own step only goes forward, and a resume goes back to a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    def __init__(self, start: TrackerStart) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        if start.previous_id:
            self.id = start.previous_id
            client.update_run(self.id, status="RUNNING")
            return
        found = client.get_experiment_by_name(start.project)
        experiment = found.experiment_id if found else client.create_experiment(start.project)
        self.id = client.create_run(experiment, run_name=start.name).info.run_id
        settings = [Param(_key(k), str(v)[:6000]) for k, v in start.settings.items()]
        client.log_batch(self.id, params=settings)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self.id, [Metric(_key(k), v, now, step) for k, v in values.items()])

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


def _key(name: str) -> str:
    """MLflow refuses other characters."""
    return re.sub(r"[^\w./ -]", "_", name)


# By the name of the setting, which is also that of the package.
TRACKERS: dict[str, Callable[[TrackerStart], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}
