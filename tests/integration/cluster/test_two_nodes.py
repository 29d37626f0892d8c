"""Runs that join a real cluster of two nodes on this machine."""

import asyncio
import os
import signal
import tempfile
import threading
import time
from unittest import mock

import psutil
import pytest
from ray.cluster_utils import Cluster as Nodes
from safetensors.torch import load_file
from support import offline_data

import reinforge
from reinforge.cluster.layout import MemorySizes, choose_layout
from reinforge.cluster.local import on_loopback
from reinforge.cluster.session import connect
from reinforge.cluster.worker import results
from reinforge.config.settings import ClusterSettings
from reinforge.core.errors import ReinforgeError, UserError
from reinforge.runs.run import Run

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def nodes():
    """The head has the learners' `steady` and room for one sampler. Its GPUs are only numbers."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder),
        on_loopback(),
    ):
        nodes = Nodes()
        try:
            nodes.add_node(num_cpus=2, num_gpus=4, resources={"steady": 2, "seat": 1})
            yield nodes
        finally:
            nodes.shutdown()


def is_gone(pid):
    try:
        psutil.Process(pid).wait(30)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_run_finishes_as_if_no_sampler_node_or_learner_had_been_killed(
    nodes, job, tmp_path, caplog
):
    second = nodes.add_node(num_cpus=2, resources={"seat": 1})
    raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
    run, steps, pids, is_repaired = Run(job["out"]), [], set(), threading.Event()
    is_repaired.set()

    async def digits(completion):
        while not is_repaired.is_set():  # or the run would end before the successor has loaded
            await asyncio.sleep(0.1)
            if len(run.info["samplers"]) == 2 and len(pids | listed("samplers")) == 4:
                is_repaired.set()
        return offline_data.digits(completion)

    def listed(role):
        return {worker["pid"] for worker in run.info[role]}

    def kill_in_the_next_step(processes):
        """Frozen first, so that they die with requests in hand."""
        for process in processes:
            process.suspend()
        threading.Timer(3, lambda: [process.kill() for process in processes]).start()

    def on_step(row):
        steps.append(row["step"])
        pids.update(listed("learners") | listed("samplers"))
        if len(steps) == 1:
            kill_in_the_next_step([psutil.Process(min(listed("samplers")))])
            is_repaired.clear()
        elif len(steps) == 3:
            on_node = raylet.children(recursive=True)
            assert len(listed("samplers") & {process.pid for process in on_node}) == 1
            kill_in_the_next_step([raylet, *on_node])
        elif len(steps) == 5:
            assert len(listed("samplers")) == 1
            os.kill(min(listed("learners")), signal.SIGKILL)

    settings = [*job["set"], "checkpoint.every=4", "eval.holdout=5", "eval.samples=2"]
    settings += ["grading.timeout=100"]
    job |= {"reward": digits, "steps": 6}
    alone = reinforge.train(**job | {"out": tmp_path / "alone", "set": settings})
    settings += [f"cluster.address={nodes.address}", "cluster.samplers=2", "cluster.timeout=60"]
    settings += ["cluster.learner.custom.steady=1", "cluster.sampler.custom.seat=1"]
    reinforge.train(**job | {"set": settings}, on_step=on_step)

    assert run.status == "finished" and steps == [1, 2, 3, 4, 5, 5, 6]
    assert caplog.text.count("reissuing 8 requests") == 2 and "from step 4" in caplog.text
    for key in ("step", "reward", "tokens_generated", "grad_norm"):
        assert [row[key] for row in run.metrics] == pytest.approx(
            [row[key] for row in alone.metrics], rel=1e-4
        )
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-5
    for step in (0, 6):  # five tasks, which two samplers cannot halve
        ours, theirs = (
            [e["completion"] for e in r.episodes.read("eval", step)] for r in (run, alone)
        )
        assert ours == theirs and len(ours) == 5 * 2
    ours, theirs = (load_file(own.model / "model.safetensors") for own in (run, alone))
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-3
    assert len(pids) == 6 and os.getpid() not in pids and all(map(is_gone, pids))


def test_an_offline_run_moves_to_a_cluster_and_back(nodes, tiny_model, tmp_path):
    data = offline_data.write(tmp_path / "pairs.jsonl", offline_data.pairs())

    def train(name, steps, **settings):
        out = tmp_path / name
        return offline_data.train("dpo", tiny_model(), data, out, steps, resume=True, **settings)

    train("moved", 1)
    info = train("moved", 2, cluster__address=nodes.address).info
    assert info["samplers"] == [] and info["learners"][0]["pid"] != os.getpid()
    moved, alone = train("moved", 3, cluster=None), train("alone", 3)
    assert moved.info["learners"][0]["pid"] == os.getpid()
    losses = [[row["loss"] for row in run.metrics] for run in (moved, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_sampler_sees_the_gpus_of_the_learners_that_it_is_bundled_with(nodes):
    settings = ClusterSettings(address=nodes.address, gpus=2, engine="vllm", sampler={"gpus": 2})
    with connect(settings) as cluster:
        assert cluster.on_a_gpu(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) in list("0123")
        cluster.arrange(choose_layout(settings, cluster.nodes, MemorySizes(1, 1, gpu=100)))
        workers = cluster.start("learner", [lambda: dict(os.environ)] * 2)
        workers += cluster.start("sampler", [lambda: dict(os.environ)])
        first, second, both = results([w.call("get", "CUDA_VISIBLE_DEVICES") for w in workers])
    assert first != second and sorted(both.split(",")) == sorted([first, second])


def test_waits_for_room_are_bounded_and_a_failed_start_brings_its_traceback(nodes):
    def broken():
        return {}["no such key"]

    wanted = {"env_workers": 1, "env_worker": {"cpus": 64}, "reward_workers": 1}
    with connect(ClusterSettings(address=nodes.address, **wanted)) as cluster:
        with pytest.raises(ReinforgeError, match=r"(?s)reward worker 0.*in broken.*no such key"):
            cluster.start("reward_worker", [broken])
        cluster.settings = cluster.settings.model_copy(update={"timeout": 6})
        started = time.monotonic()
        with pytest.raises(UserError, match=r"no room .* within 6 s.*needs 64\S* CPU"):
            cluster.start("env_worker", [dict])
        assert time.monotonic() - started < 20
