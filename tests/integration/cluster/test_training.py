"""Training on a real Ray: asynchronous runs, and what is refused."""

import asyncio
import os
import signal

import pytest
from support import tool_tasks
from support.builders import changed

import reinforge
from reinforge import UserError

pytestmark = pytest.mark.real
STEPS, STOP_AT, BOUND = 7, 3, 2


class Slow(tool_tasks.Digits):
    async def step(self, text):
        await asyncio.sleep(0.03 * len(text))
        return super().step(text)


def test_a_stopped_run_resumes_with_every_task_once_and_no_token_too_old(job, local_ray):
    def stop(row):
        if row["step"] == STOP_AT:
            os.kill(os.getpid(), signal.SIGINT)

    del job["reward"]
    settings = "rollout.prompts=2", "eval.holdout=2", "eval.every=2", "eval.samples=2"
    job = changed(job, *settings, f"cluster.max_staleness={BOUND}", recipe="tis", env=Slow)
    with pytest.raises(KeyboardInterrupt):
        reinforge.train(**job | {"steps": STEPS}, on_step=stop)
    run = reinforge.train(**job | {"steps": STEPS}, resume=True)
    rows = [row for step in range(1, STEPS + 1) for row in run.episodes.read("train", step)]
    assert len({row["task"] for row in rows}) == len(rows) / 4 == 14  # one whole epoch
    ages = [row["staleness_max"] for row in run.metrics]
    assert max(ages) <= BOUND and min(ages[1:STOP_AT]) > 0 and ages[STOP_AT] == 0
    assert all(row["logprob_gap"] < 1e-4 for row in run.metrics)
    assert [row["step"] for row in run.evals] == [0, 2, 4, 6, 7]


def test_staleness_is_not_placement(job, local_ray):
    reinforge.train(**job | {"steps": 1})
    with pytest.raises(UserError, match=r"changed: cluster.max_staleness \(was 0, now 1\)\."):
        reinforge.train(out=job["out"], resume=True, set=["cluster.max_staleness=1"])


def test_a_local_ray_refuses_at_once_what_it_cannot_hold_or_run(job, local_ray):
    for asked, cause in [
        ({"set": ["cluster.learner.cpus=4096"]}, r"needs 4096\S* CPU, and the cluster has"),
        ({"set": ["cluster.gpus=4096", "model.device=auto"]}, r"needs 4096 GPU"),
        ({"set": ["cluster.samplers=2"], "recipe": "nlpo"}, r"mask needs that model beside"),
    ]:
        with pytest.raises(UserError, match=cause):
            reinforge.train(**job | asked | {"set": job["set"] + asked["set"]})
        assert not job["out"].exists()
