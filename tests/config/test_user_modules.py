"""Modules that a user's file imports from its own folder."""

import shutil
import subprocess
import sys

import pytest

import reinforge
from reinforge import UserError

FILES = {
    "rew.py": "import json\nfrom my_helper import score\n"
    "def digits(completion):\n    return score(completion)\n",
    "my_helper.py": "def score(text):\n    from my_tools import scale\n"
    "    return scale.FACTOR * len(text)\n",
    "my_tools/__init__.py": "",
    "my_tools/scale.py": "from .base import FACTOR\n",
    "my_tools/base.py": "FACTOR = 1\n",
}


@pytest.fixture
def folder(job, tmp_path):
    for name, text in (FILES | {"unused.py": ""}).items():
        (file := tmp_path / "own" / name).parent.mkdir(exist_ok=True)
        file.write_text(text)
    reinforge.train(**job | {"reward": f"{tmp_path}/own/rew.py:digits", "steps": 1})
    return tmp_path / "own"


def test_a_change_to_one_is_refused_on_resume(job, folder):
    (folder / "unused.py").write_text("FACTOR = 2\n")
    reinforge.train(out=job["out"], resume=True, steps=2)
    (folder / "my_tools" / "base.py").write_text("FACTOR = -100\n")
    with pytest.raises(UserError, match=r"my_tools/base\.py, which the code imports"):
        reinforge.train(out=job["out"], resume=True, steps=3)


@pytest.mark.slow
def test_their_copies_serve_when_they_are_gone(job, folder):
    code = job["out"] / "code"
    assert {str(f.relative_to(code)): f.read_text() for f in code.rglob("*.py")} == FILES
    shutil.rmtree(folder)
    command = [sys.executable, "-m", "reinforge", "train", "--resume", "--steps", "2"]
    subprocess.run([*command, "--out", job["out"]], check=True)
    assert [row["ungraded"] for row in reinforge.Run(job["out"]).metrics] == [0, 0]
