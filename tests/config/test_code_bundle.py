"""The user's code, in a process that cannot see the files."""

import pickle
import shutil
import subprocess
import sys

import pytest

from reinforge.config.parts import load_part
from reinforge.config.settings import PartSpec
from reinforge.config.user_modules import pack

FILES = {
    "own_part.py": (
        "import json, own_near\n"
        "def total(*, other=''):\n"
        "    from own_kit.deep import late\n"
        "    import own_space.inner\n"
        "    return own_near.ONE + late.twenty() + own_space.inner.HUNDREDS\n"
        "def broken():\n"
        "    return 1 / 0\n"
    ),
    "own_near.py": "ONE = 1\n",
    "own_kit/__init__.py": "",
    "own_kit/ten.py": "TEN = 10\n",
    "own_kit/deep/__init__.py": "",
    "own_kit/deep/late.py": "from ..ten import TEN\ndef twenty():\n    return 2 * TEN\n",
    "own_space/inner.py": "HUNDREDS = 300\n",
    "own_unused.py": "",
    "apart/own_named.py": "import own_beside\ndef run():\n    return own_beside.WORD\n",
    "apart/own_beside.py": "WORD = 'beside'\n",
}
ELSEWHERE = """
import pickle, sys
from reinforge.config.lookup import find
shipment, function, folder = pickle.load(sys.stdin.buffer)
shipment.install()
total = pickle.loads(function)
print(total(), find(f"{folder}/own_part.py:total", {}, "it") is total)
print(find(f"{folder}/apart/own_named.py:run", {}, "it")())
find(f"{folder}/own_part.py:broken", {}, "it")()
"""


@pytest.fixture
def part(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    spec = PartSpec(
        name=f"{tmp_path}/own_part.py:total", other=f"{tmp_path}/apart/own_named.py:run"
    )
    yield load_part("it", spec, {}, ())
    del sys.modules["own_near"]


def test_a_part_and_all_that_it_imports_load_where_the_files_are_not(part, tmp_path):
    bundle = pack([part])
    assert not bundle.modules.keys() & {"own_unused", "json", "pytest", "reinforge", "__main__"}
    assert "own_kit" not in sys.modules
    shutil.rmtree(tmp_path)
    sent = pickle.dumps((bundle, pickle.dumps(part.function), str(tmp_path)))
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], input=sent, capture_output=True)
    assert done.stdout.split() == [b"321", b"True", b"beside"], done.stderr.decode()
    assert f'"{tmp_path}/own_part.py", line 7, in broken' in done.stderr.decode()
