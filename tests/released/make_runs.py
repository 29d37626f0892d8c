"""Makes the run folders that every later release must open. Run it once for each new format.

Their settings' paths are made relative, so that the folders can move.
"""

import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support import tiny  # noqa: E402

import reinforge  # noqa: E402
import reinforge.control  # noqa: E402
from reinforge.runs.run import FORMAT_VERSION  # noqa: E402

folder = HERE / f"format-{FORMAT_VERSION}"
folder.mkdir()
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
model = tiny.save_model(folder / "start", **sizes, **heads)
reward = folder / "reward.py"
reward.write_text("def digits(completion):\n    return sum(map(str.isdigit, completion)) / 6\n")
shared = {"model": model, "data": [f"{n}+1?" for n in range(8)], "reward": f"{reward}:digits"}
small = {"rollout": {"prompts": 2, "group_size": 4, "max_tokens": 6}, "optim.lr": 0.01}
small |= {"eval.holdout": 2, "checkpoint.keep": 1, "model.device": "cpu"}
for name, own in {
    "grpo": {"objective.terms.kl.weight": 0.1},
    "ppo": {"model.adapter": {"name": "lora", "rank": 2}},
}.items():
    reinforge.train(**shared, recipe=name, out=folder / name, steps=2, set=small | own)
reward.unlink()

small = {"network.hidden": [8], "eval.episodes": 1, "checkpoint.keep": 1}
small |= {"control": {"envs": 1, "rollout_steps": 32}}
for name, env, own in [
    ("ppo", "CartPole-v1", {"control.minibatch": 16}),
    ("sac", "Pendulum-v1", {"replay.warmup": 16}),
]:
    out = folder / f"control-{name}"
    reinforge.control.train(recipe=name, env=env, out=out, steps=64, set=small | own)

for file in folder.rglob("*"):
    if file.name == ".lock" or file.name == "README.md":
        file.unlink()
    elif file.suffix in (".toml", ".json") and str(folder) in (text := file.read_text()):
        file.write_text(text.replace(str(folder), ".."))
for cache in folder.rglob("__pycache__"):
    shutil.rmtree(cache)
