"""What a user who lacks an optional package is told."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from reinforge.core.errors import UserError
from reinforge.core.extras import EXTRAS, require_extra

ROOT = Path(__file__).parents[2]


def test_the_table_is_that_of_pyproject():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {k: v for k, v in extras["optional-dependencies"].items() if k != "dev"}
    assert {extra: list(own.values()) for extra, own in EXTRAS.items()} == declared


def test_every_check_names_an_extra_of_the_table():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r'(?:require|missing)_extra\((?:f?"[^"]*"|\w+), "([^"]+)"', source))
    assert named == EXTRAS.keys() - {"tensorboard", "wandb", "mlflow"}  # trackers go by their names


def test_the_command_can_be_pasted_into_a_shell(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UserError) as refusal:
        require_extra("Recording", "control")
    assert str(refusal.value).startswith("Recording needs the extra `control`. Install it: ")
    assert re.search(r"pip install 'gymnasium>=\S+' 'minari>=\S+' 'h5py>=\S+'$", str(refusal.value))
    require_extra("Training", "control", "json")  # only the modules that are named count
