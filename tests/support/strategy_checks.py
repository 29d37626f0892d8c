"""What every strategy must do: resume bit for bit, under any objective."""

import tomli_w

import reinforge
from reinforge.config.recipes import load_recipe
from support.builders import changed, final_weights

OBJECTIVES = ["grpo", "rloo", "cispo"]


def under_objective(recipe, objective, folder):
    """A recipe file with the strategy of one recipe and the objective of another."""
    tables = load_recipe(recipe).tables
    own = {key: tables[key] for key in ("strategy", "objectives") if key in tables}
    if "heads" in tables.get("objective", {}):  # the strategy reads them, and a term trains them
        own["objective"] = {key: tables["objective"][key] for key in ("heads", "terms")}
    path = folder / f"{recipe}_with_{objective}.toml"
    path.write_text(tomli_w.dumps({"extends": objective, **own}))
    return path


def check_strategy(job, folder, recipe, objective=None):
    """Trains `job` whole, and again with a stop halfway. Gives the whole run."""
    job = changed(job, recipe=under_objective(recipe, objective, folder) if objective else recipe)
    whole = reinforge.train(**job | {"out": folder / "whole"})
    reinforge.train(**job | {"out": folder / "halves", "steps": (job["steps"] + 1) // 2})
    resumed = reinforge.train(**job | {"out": folder / "halves"}, resume=True)
    assert any(row["grad_norm"] for row in whole.metrics)
    assert _untimed(resumed) == _untimed(whole)
    assert final_weights(resumed) == final_weights(whole)
    return whole


def _untimed(run):
    keys = "step", "reward", "tokens_generated", "grad_norm"
    return [[row[key] for key in keys] for row in run.metrics]
