import asyncio
import importlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from reinforge.config.settings import GradingSettings, PartSpec
from reinforge.core.records import Episode, Group, Task
from reinforge.core.scores import Status
from reinforge.rewards.grader import Grader

REWARD = """\
import os, pathlib, subprocess, sys, time

def act(completion):
    if completion == "raise":
        raise ValueError("no good")
    if completion == "crash":
        os._exit(3)
    if completion == "print":
        print("from Python")
        os.write(1, b"from C")
    if completion == "nap":
        time.sleep(0.2)
    if completion == "grow":
        held = b"x" * 200_000_000
        time.sleep(60)
    if completion == "hang":
        child = subprocess.Popen(["sleep", "60"])
        note = pathlib.Path(__file__).with_name("writing")
        note.write_text(f"{os.getpid()} {child.pid}")
        note.rename(note.with_name("pids"))
        sum(range(10**11))  # holds the interpreter's lock
    return os.getpid()

async def later(episode):
    return len(episode.completion)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my_reward.py").write_text(REWARD)
    return tmp_path / "my_reward.py"


def rewards(name, **limits):
    return Grader({"it": PartSpec(name=name)}, {}, GradingSettings(workers=1, **limits), 16)


def group(*replies):
    return Group(tuple(Episode(Task("t", "p"), (), completion=reply) for reply in replies))


def scores(grader, *replies):
    return [e.scores["it"] for e in asyncio.run(grader.grade(group(*replies))).episodes]


def eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.02)
    return False


def ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_worker_serves_successive_loops_until_it_is_closed(file):
    with rewards(f"{file}:act") as grader:
        (pid,) = {scores(grader, "x")[0].value for _ in range(3)}
        assert pid != os.getpid()
        os.kill(int(pid), signal.SIGINT)
        assert scores(grader, "nap")[0].value == pid
    assert ended(pid)


def test_an_async_function_gets_the_episode_in_a_worker(file):
    with rewards(f"{file}:later") as grader:
        assert [score.value for score in scores(grader, "a", "abc")] == [1, 3]


def test_an_importable_object_runs_in_a_worker_unless_in_process_is_set(file, monkeypatch):
    file = file.rename(file.with_name("my_module.py"))
    monkeypatch.syspath_prepend(file.parent)
    function = importlib.import_module("my_module").act
    try:
        with rewards(function) as apart, rewards(function, in_process=True) as here:
            assert scores(apart, "x")[0].value not in (None, os.getpid())
            assert scores(here, "x")[0].value == os.getpid()
        file.unlink()
        with rewards(function) as no_longer_importable:
            assert scores(no_longer_importable, "x")[0].value == os.getpid()
    finally:
        del sys.modules["my_module"]


def test_errors_and_crashes_are_ungraded_and_grading_goes_on(file):
    with rewards(f"{file}:act") as grader:
        file.write_text("edited while the run goes on")
        raised, crashed, fine = scores(grader, "raise", "crash", "x")
    assert (raised.value, raised.detail) == (None, "ValueError: no good (my_reward.py, line 5)")
    assert (crashed.value, crashed.status) == (None, Status.ERROR)
    assert "exit code 3" in crashed.detail
    assert fine.status is Status.GRADED


def test_the_deadline_leaves_out_loading_queueing_and_a_blocked_loop(file):
    file.write_text(REWARD + "time.sleep(0.9)\n")

    async def beside_a_sampler(grader):
        grading = asyncio.create_task(grader.grade(group(*["nap"] * 5)))
        await asyncio.sleep(0.05)
        time.sleep(2)
        return await grading

    with rewards(f"{file}:act", timeout=0.8) as grader:
        graded = asyncio.run(beside_a_sampler(grader))
    assert {e.scores["it"].status for e in graded.episodes} == {Status.GRADED}


def test_a_hang_is_killed_with_its_children(file):
    with rewards(f"{file}:act", timeout=0.7) as grader:
        hung, fine = scores(grader, "hang", "x")
        assert (hung.value, hung.status, fine.status) == (None, Status.TIMEOUT, Status.GRADED)
        assert eventually(lambda: all(map(ended, file.with_name("pids").read_text().split())))


def test_a_worker_that_outgrows_its_memory_is_replaced(file):
    with rewards(f"{file}:act", memory_gb=0.05) as grader:
        grown, fine = scores(grader, "grow", "x")
    assert (grown.value, fine.status) == (None, Status.GRADED)
    assert "grading.memory_gb" in grown.detail


def test_prints_go_to_standard_error(file, capfd):
    with rewards(f"{file}:act") as grader:
        assert scores(grader, "print")[0].status is Status.GRADED
    assert tuple(capfd.readouterr()) == ("", "from Python\nfrom C")


def test_a_cancelled_grade_leaves_no_answer_for_the_next_one(file):
    async def cancel_then_grade(grader):
        await grader.grade(group("x"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(grader.grade(group(*["nap"] * 500)), 0.05)
        return await grader.grade(group("raise"))

    with rewards(f"{file}:act") as grader:
        assert "no good" in asyncio.run(cancel_then_grade(grader)).episodes[0].scores["it"].detail


def test_a_hung_worker_dies_with_a_killed_parent(file):
    program = (
        "import asyncio, sys; from reinforge.config.settings import *;"
        "from reinforge.core.records import *; from reinforge.rewards.grader import Grader;"
        "grader = Grader({'it': PartSpec(name=sys.argv[1])}, {}, GradingSettings(timeout=60), 1);"
        "asyncio.run(grader.grade(Group((Episode(Task('t', 'p'), (), completion='hang'),))))"
    )
    with subprocess.Popen([sys.executable, "-c", program, f"{file}:act"]) as parent:
        started = eventually(file.with_name("pids").exists)
        parent.kill()
    assert started
    assert eventually(lambda: all(map(ended, file.with_name("pids").read_text().split())))
