"""Rewrites the parts of the docs that come from the source. Run it with `make docs`."""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel

from reinforge import list_recipes
from reinforge.config.recipes import Family
from reinforge.config.resolve import setting_keys
from reinforge.config.settings import PartSpec, Settings
from reinforge.config.settings.control import ControlSettings
from reinforge.config.slots import SLOTS
from reinforge.objectives.frame import FACTS
from reinforge.objectives.parts.signals.per_token import READERS

DOCS = Path(__file__).parent


def table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def settings(kind: type[BaseModel] = Settings) -> str:
    rows = []
    for key, field in setting_keys(kind).items():
        default = field.default.name if isinstance(field.default, PartSpec) else field.default
        unset = field.is_required() or default in (None, {}, []) or isinstance(default, BaseModel)
        shown = "" if unset else f"`{json.dumps(default)}`"
        rows.append([f"`{key}`", shown, field.description or ""])
    return table(["Setting", "Default", "Meaning"], rows)


def methods(family: Family = "language") -> str:
    rows = [
        [f"`{r.name}`", f"{a.title}. {a.summary}", a.paper, f"**{a.fidelity}**. {a.notes}"]
        for r in list_recipes(family)
        for a in [r.about]
    ]
    return table(["Recipe", "Method", "Source", "Fidelity"], rows)


def same_objective() -> str:
    sharing = defaultdict(list)
    for recipe in list_recipes():
        if objective := recipe.tables.get("objective"):
            sharing[json.dumps(objective, sort_keys=True)].append(f"`{recipe.name}`")
    return "\n".join(f"- {', '.join(names)}" for names in sharing.values() if names[1:])


def described(functions: dict) -> str:
    rows = [[f"`{name}`", inspect.getdoc(function) or ""] for name, function in functions.items()]
    return table(["Name", "Value"], rows)


def parts() -> str:
    sections = []
    for slot, functions in ((key, slot.parts) for key, slot in SLOTS.items()):
        if not slot.startswith(("objective", "strategy", "offline", "dense")):
            continue
        rows = []
        for name, function in sorted(functions.items()):
            parameters = inspect.signature(function).parameters.values()
            own = [
                f"`{p.name}`" if p.default is p.empty else f"`{p.name}={p.default}`"
                for p in parameters
                if p.kind is p.KEYWORD_ONLY
            ]
            rows.append([f"`{name}`", inspect.getdoc(function) or "", " ".join(own)])
        sections.append(f"## `{slot}`\n\n{table(['Part', 'Formula', 'Settings'], rows)}")
    return "\n\n".join(sections)


BLOCKS = {
    "settings": settings,
    "methods": methods,
    "control-settings": lambda: settings(ControlSettings),
    "control-methods": lambda: methods("control"),
    "same-objective": same_objective,
    "facts": lambda: described(FACTS),
    "signals": lambda: described(READERS),
    "parts": parts,
}


def regenerated(text: str) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n{BLOCKS[match[1]]()}\n<!-- end -->"

    return re.sub(
        rf"<!-- generated: ({'|'.join(BLOCKS)}) -->\n.*?<!-- end -->", fill, text, flags=re.S
    )


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        if (text := regenerated(page.read_text("utf-8"))) != page.read_text("utf-8"):
            page.write_text(text, "utf-8")
