"""Reinforge as a stranger installs it: away from the checkout, beside only what it declares."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import reinforge

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def needed(requirements, extras=("",), seen=None):
    """The installed distributions that these requirements lead to."""
    seen = set() if seen is None else seen
    for wanted in map(Requirement, requirements):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in extras)
        if applies and (key := (canonicalize_name(wanted.name), *wanted.extras)) not in seen:
            seen.add(key)
            yield (found := importlib.metadata.distribution(wanted.name))
            yield from needed(found.requires or (), ("", *wanted.extras), seen)


def install(what, folder):
    """Into a new environment. Links to this one's packages stand in for downloading them."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in needed(PROJECT["dependencies"]):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", what], check=True)

    def run(*arguments):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        command = [folder / "bin/reinforge", *map(str, arguments)]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, repository], check=True)
    return install(next(folder.glob("*.whl")), folder / "env")


@pytest.fixture
def from_git(repository, tmp_path):
    return install(f"git+{repository.as_uri()}", tmp_path / "env")


@pytest.mark.parametrize(
    "way", ["from_wheel", pytest.param("from_git", marks=pytest.mark.evidence)]
)
def test_it_runs_the_demo_and_has_its_recipes(way, request, tiny_model, tmp_path):
    run, out = request.getfixturevalue(way), tmp_path / "demo"
    done = run("demo", "--out", out, "--set", f"model={tiny_model()}", "--set", "steps=2")
    assert done.returncode == 0, done.stderr
    assert "<script" in (out / "report.html").read_text()
    listed = [recipe["name"] for recipe in json.loads(run("recipes", "--json").stdout)]
    assert listed == [recipe.name for recipe in reinforge.list_recipes()]


@pytest.mark.parametrize(
    ("arguments", "package"),
    [
        ("control train --recipe ppo --env CartPole-v1", "gymnasium"),
        ("train --model {} --env wordle --set cluster.learners=2", "ray"),
        ("train --model {} --env textarena --set env.id=Wordle-v0", "textarena"),
        ("data reasoning_gym:basic_arithmetic", "reasoning-gym"),
    ],
)
def test_a_missing_extra_names_its_install_command(from_wheel, tiny_model, arguments, package):
    done = from_wheel(*arguments.format(tiny_model()).split())
    assert done.returncode == 2, done.stderr
    assert package in done.stderr.partition("pip install")[2]
