"""The examples need GPUs. Their settings, files and layouts can be checked without."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from reinforge.cluster.layout import MemorySizes, choose_layout, shortfall
from reinforge.config.lookup import file_of
from reinforge.training.arguments import requested_settings

FOLDER = Path(__file__).parents[2] / "examples/cluster"
NODE = {"CPU": 64, "GPU": 8}
EIGHT_BILLION = MemorySizes(learner=16 * 8_200_000_000, sampler=2 * 8_200_000_000, gpu=80 * 10**9)
COMMANDS = {
    "agent.toml": lambda text: re.search("reinforge train.*", text)[0],
    "slurm.sh": lambda text: text.replace("\\\n", "").rpartition(" -- ")[2],
    "kuberay.yaml": lambda text: yaml.safe_load(text)["spec"]["entrypoint"],
}


@pytest.mark.parametrize("name, nodes", [("agent.toml", 1), ("slurm.sh", 2), ("kuberay.yaml", 2)])
def test_an_example_has_sound_settings_and_uses_all_of_its_gpus(name, nodes):
    words = shlex.split(COMMANDS[name]((FOLDER / name).read_text()))
    assert words[:2] == ["reinforge", "train"] and words[2].endswith("examples/cluster/agent.toml")
    overrides = [words[index + 1] for index, word in enumerate(words) if word == "--set"]
    settings = requested_settings(FOLDER / "agent.toml", {}, overrides)
    assert file_of(settings.agent.name).is_file()
    layout = choose_layout(settings.cluster, [NODE] * nodes, EIGHT_BILLION)
    assert shortfall(layout, [NODE] * nodes) is None and not layout.colocated
    assert sum(share.count * share.gpus for share in layout.shares.values()) == 8 * nodes
