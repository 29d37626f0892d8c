"""A Ray that starts by itself, and what a run does without one."""

import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import ray

import reinforge
from reinforge.cluster.session import connect
from reinforge.cluster.worker import LearnerLost, Worker
from reinforge.config.settings import ClusterSettings
from reinforge.core.errors import Interrupted, ReinforgeError, UserError
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.run import Run
from reinforge.training.backends.connect import restarting

CONTROLLER = """
import signal, sys
from reinforge.cluster.session import connect
from reinforge.cluster.worker import results
from reinforge.config.settings import ClusterSettings

signal.signal(signal.SIGTERM, lambda *_: None)  # as a run does, to save
with connect(ClusterSettings(reward_workers=1)) as cluster:
    (worker,) = cluster.start("reward_worker", [lambda: "alive"])
    for line in sys.stdin:
        print(*results([worker.call("upper")]), flush=True)
"""


@pytest.mark.slow
def test_ray_is_not_imported_without_the_section(job):
    job |= {"steps": 1, "out": str(job["out"]), "model": str(job["model"])}
    script = f"import reinforge, sys; reinforge.train(**{job}); assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Run(job["out"]).status == "finished"


def test_missing_ray_names_its_install_command(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match="pip install 'ray"):
        reinforge.train(**job | {"set": [*job["set"], "cluster.learners=2"]})


def test_an_address_where_nothing_listens_fails_in_time():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = ClusterSettings(address=f"127.0.0.1:{closed.getsockname()[1]}", timeout=0.1)
        with pytest.raises(UserError, match=r"Cannot join Ray.*within 0.1 s"), connect(settings):
            pass


def test_restarts_without_a_new_checkpoint_are_bounded(tmp_path):
    run, attempts = Run(tmp_path), []

    def attempt(is_restart):
        attempts.append(is_restart)
        if len(attempts) == 3:
            run.checkpoints.save(5, lambda folder: None)
        raise LearnerLost("The learner 0 died.")

    with pytest.raises(ReinforgeError, match=r"learner 0 died.*restarted 3 times.*from step 5"):
        restarting(attempt, run)
    assert attempts == [False, True, True, True, True, True]


@pytest.mark.parametrize(
    ("report", "has_hint"),
    [
        ("1 worker(s) were killed due to the node running low on memory.\nRefer to...", True),
        ("Worker exit type: SYSTEM_ERROR. Some common causes include: the OOM killer.", True),
        ("The actor is dead because its node has died.", False),
    ],
)
def test_a_death_for_want_of_memory_names_the_setting(report, has_hint):
    error = Worker("learner", 0, None).error_of(ray.exceptions.RayError(report))
    assert isinstance(error, LearnerLost)
    assert ("learner.memory_gb" in str(error)) == has_hint


def test_a_stop_signal_that_also_ends_a_learner_starts_nothing_again(tmp_path):
    async def update():
        signal.raise_signal(signal.SIGTERM)
        raise LearnerLost("The learner 0 died.")

    (tmp_path / "run.json").write_text('{"status": "running"}')
    with pytest.raises(Interrupted, match=r"could not save.*learner 0 died.*--resume"):
        restarting(lambda is_restart: run_to_end(update()), Run(tmp_path))
    assert Run(tmp_path).status == "interrupted"


@pytest.mark.real
def test_a_local_ray_stays_on_loopback_outlives_stop_signals_and_dies_with_its_controller():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", CONTROLLER], process_group=0, **pipes) as child:
        try:
            for _ in range(2):
                child.stdin.write("\n")
                assert child.stdout.readline() == "ALIVE\n"
                os.killpg(child.pid, signal.SIGTERM)
                time.sleep(0.5)
            started = psutil.Process(child.pid).children(recursive=True)
            ends = [end for p in started for c in p.net_connections() for end in (c.laddr, c.raddr)]
            assert {end.ip.removeprefix("::ffff:") for end in ends if end} == {"127.0.0.1"}
            assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
        finally:
            child.kill()
    _, left = psutil.wait_procs(started, timeout=20)
    assert not [process for process in left if process.status() != psutil.STATUS_ZOMBIE]


def test_another_ray_is_refused_only_on_loopback(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.70.0")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    for name in ("init", "shutdown"):
        monkeypatch.setattr(ray, name, mock.Mock())
    monkeypatch.setattr("reinforge.cluster.session.Cluster", mock.Mock())
    with pytest.raises(UserError, match=r"needs Ray 2\.61.*2\.70"), connect(ClusterSettings()):
        pass
    with connect(ClusterSettings(address="auto")):
        assert [call.args for call in ray.init.call_args_list] == [("auto",)]
