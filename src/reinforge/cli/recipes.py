import json
import textwrap
from typing import TYPE_CHECKING

from reinforge.cli.options import Json, RecipeName
from reinforge.runs.progress import printable

if TYPE_CHECKING:
    from reinforge.config.recipes import Family, Recipe

_WIDTH = 100
_LITERALS = {"None": "none", "True": "true", "False": "false"}


def command(name: RecipeName = None, as_json: Json = False) -> None:
    """List the methods, or explain one."""
    show("language", name, as_json)


def show(family: "Family", name: str | None, as_json: bool) -> None:
    from reinforge.config.recipes import list_recipes, load_recipe

    recipes = list_recipes(family) if name is None else [load_recipe(name, family)]
    if as_json:
        print(json.dumps([{"name": r.name} | r.about.model_dump() for r in recipes]))
    elif name is None:
        width = max(len(recipe.name) for recipe in recipes) + 2
        for recipe in recipes:
            about = recipe.about
            print(f"{recipe.name:<{width}}{about.fidelity:<13}{about.title}")
    else:
        print(_explained(recipes[0]))


def _explained(recipe: "Recipe") -> str:
    from reinforge.config.part_docs import describe_part
    from reinforge.config.tables import leaves, part_tables

    about, tables = recipe.about, recipe.tables
    lines = [" ".join([about.title or recipe.name, f"({about.paper})" if about.paper else ""])]
    fidelity = f"Fidelity: {about.fidelity}. {about.notes}" if about.title else ""
    for paragraph in filter(None, [about.summary, fidelity]):
        lines += ["", textwrap.fill(paragraph, _WIDTH)]
    parts = dict(part_tables(tables))
    for key, table in sorted(parts.items(), key=lambda item: _stage(item[0])):
        described = describe_part(key, table["name"])
        values = {
            k: json.dumps(v) for k, v in table.items() if k != "name" and f"{key}.{k}" not in parts
        }
        lines += ["", f"{key} = {table['name']}"]
        if described:
            formula = " ".join(described.formula.split())
            lines += textwrap.wrap(formula, _WIDTH, initial_indent="    ", subsequent_indent="    ")
            defaults = {k: _LITERALS.get(v, v) for k, v in described.defaults.items()}
            values = defaults | values
        lines += [f"    .{name} = {value}" for name, value in values.items()]
    rest = [
        (k, v) for k, v in leaves(tables) if not any(k.startswith(f"{part}.") for part in parts)
    ]
    lines += [f"\n{key} = {json.dumps(value)}" for key, value in rest]
    return printable("\n".join(lines))


def _stage(key: str) -> int:
    """Where a part comes in a step."""
    from reinforge.config.slots import SLOTS, slot_of

    slot = slot_of(key)
    return list(SLOTS).index(slot.key) if slot else len(SLOTS)
