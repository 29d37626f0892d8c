import asyncio
import json
import shutil

import pytest

from reinforge.config.settings import GradingSettings, PartSpec
from reinforge.core.records import Episode, Group, Task
from reinforge.rewards.grader import Grader


@pytest.fixture
def graded():
    """Checks the rows' references and then grades (row, reply) pairs, as a run would."""

    def grade(name, pairs, **settings):
        tasks = [Task(str(i), "p", row.get("answer"), row) for i, (row, _) in enumerate(pairs)]
        episodes = [Episode(t, (), completion=p[1]) for t, p in zip(tasks, pairs, strict=True)]
        specs = {"it": PartSpec(name=name, **settings)}
        with Grader(specs, {}, GradingSettings(workers=2), 16) as grader:
            asyncio.run(grader.check(tasks))
            group = asyncio.run(grader.grade(Group(tuple(episodes))))
        return [episode.scores["it"] for episode in group.episodes]

    return grade


@pytest.fixture(scope="session")
def shared_rows(shared_data):
    def read(name):
        text = (shared_data / name).read_text()
        return json.loads(text) if name.endswith(".json") else [*map(json.loads, text.splitlines())]

    return read


@pytest.fixture
def bubblewrap():
    if shutil.which("bwrap") is None:
        pytest.skip("needs the system package bubblewrap")
