import sys
import threading

import pytest
from support.builders import changed

import reinforge
from reinforge.runs import tracker_feed
from reinforge.runs.trackers import TRACKERS


class Fake:
    id = "fake"

    def __init__(self, opening):
        self.rows = []

    def log(self, step, values):
        self.rows.append((step, values))

    def close(self, failed):
        self.failed = failed


def fail(*_):
    raise ConnectionError("the server is down")


@pytest.mark.parametrize("where", ["__init__", "log", "close"])
def test_a_trackers_failure_is_said_once_and_never_stops_training(job, monkeypatch, caplog, where):
    monkeypatch.setitem(TRACKERS, "wandb", type("Broken", (Fake,), {where: fail}))
    run = reinforge.train(**changed(job, "tracking.wandb=true", steps=2))
    assert (run.status, len(run.metrics)) == ("finished", 2)
    assert caplog.text.count("tracking.wandb failed (ConnectionError: the server is down)") == 1


def test_a_tracker_that_hangs_does_not_hold_the_run(job, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setitem(
        TRACKERS, "wandb", type("Hung", (Fake,), {"log": lambda *_: released.wait()})
    )
    monkeypatch.setattr(tracker_feed, "PATIENCE", 0.05)
    run = reinforge.train(**changed(job, "tracking.wandb=true", steps=2))
    released.set()
    assert run.status == "finished" and "does not answer" in caplog.text


def test_a_missing_package_is_named_with_its_install_command(job, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    run = reinforge.train(**changed(job, "tracking.mlflow=true", steps=1))
    assert run.status == "finished" and "pip install mlflow" in caplog.text


def test_a_tracker_added_on_resume_gets_the_earlier_steps(job, monkeypatch):
    fake = Fake(None)
    monkeypatch.setitem(TRACKERS, "wandb", lambda opening: fake)
    reinforge.train(**changed(job, "eval.holdout=2", steps=2))
    run = reinforge.train(out=job["out"], resume=True, steps=3, set=["tracking.wandb=true"])
    for name, rows in (("reward", run.metrics), ("eval/mean_reward", run.evals)):
        expected = [(row["step"], row[name.removeprefix("eval/")]) for row in rows]
        assert [(step, values[name]) for step, values in fake.rows if name in values] == expected
    assert fake.failed is False


def stopped_and_resumed(job, tracker):
    reinforge.train(**changed(job, f"tracking.{tracker}=true", "eval.holdout=2", steps=2))
    return reinforge.train(out=job["out"], resume=True, steps=4)


def test_tensorboard_reads_each_step_once_after_a_resume_from_an_earlier_checkpoint(job):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = reinforge.train(**changed(job, "tracking.tensorboard=true", "checkpoint.every=2"))
    run.checkpoints.prune(keep=[2])
    reinforge.train(out=run, resume=True, steps=5)
    events = reader.EventAccumulator(str(run.path / "tracking/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == [
        (row["step"], pytest.approx(row["reward"])) for row in run.metrics
    ]


@pytest.mark.real
def test_mlflow_gets_one_run_across_a_resume(job, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    run, client = stopped_and_resumed(job, "mlflow"), mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("reinforge").experiment_id])
    assert (found.info.status, found.data.params["optim.lr"]) == ("FINISHED", "0.01")
    history = client.get_metric_history(found.info.run_id, "reward")
    assert sorted((m.step, m.value) for m in history) == [
        (r["step"], r["reward"]) for r in run.metrics
    ]
    assert "eval/pass_at/1" in found.data.metrics and "tracking.mlflow" not in caplog.text


@pytest.mark.real
def test_wandb_offline_records_every_step_under_one_id(job, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    run = stopped_and_resumed(job, "wandb")
    wandb.teardown()
    files = list((run.path / "tracking/wandb").glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {
        f"run-{(run.path / 'tracking/wandb.id').read_text()}.wandb"
    }
    written = b"".join(file.read_bytes() for file in files)
    assert all(repr(row["grad_norm"]).encode() in written for row in run.metrics)
    assert "tracking.wandb" not in caplog.text
