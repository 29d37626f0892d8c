"""Rewrites the tables of the audit's page: python docs/audit_table.py [RECIPE ...]

With names, only those recipes and any that lack a row are audited, and the other rows are kept.
"""

import re
import sys
import time
import tomllib
from importlib.resources import files
from pathlib import Path

from reinforge.config.recipes import recipe_names
from reinforge.experiments.audit.api import DRIFTS, audit, audit_settings
from reinforge.experiments.audit.scope import OutOfScope
from reinforge.experiments.audit.text import headline, weights

PAGE = Path(__file__).parent / "reference" / "audit-table.md"
MARK = "<!-- The rest is written by audit_table.py. -->"
WEIGHTS = ("easy", "hard", "short", "long")
COLUMNS = ("Recipe", "Found", "Cosine", "Bias", "Variance")
COLUMNS += (*(f"Cosine, drift {drift:g}" for drift in DRIFTS), *map(str.title, WEIGHTS))


def shaped_from(name: str) -> str | None:
    """The recipe that it extends, if it changes nothing but rewards, shaping, tools and prompts."""
    tables = tomllib.loads((files("reinforge.recipes") / f"{name}.toml").read_text())
    others = tables.keys() - {"extends", "about", "shaping", "reward", "grading", "tool", "data"}
    if tables.get("rollout", {}).keys() <= {"max_turns", "tool_format", "result_tag"}:
        others.discard("rollout")
    return None if others else tables.get("extends")


def obstacle(name: str) -> str | None:
    """What keeps the audit from it."""
    try:
        audit_settings(name)
    except OutOfScope as refusal:
        return re.sub(
            r" \(.*", "", re.sub(r"the column .*", "a column of the data", refusal.reason)
        )
    return None


def row(name: str) -> str:
    found = audit(name)
    how = [found.method, *(["KL"] if "KL" in found.target else [])]
    how += [f"G = {found.group_size}"] if found.group_size != 4 else []
    stale = [headline(figures)[0] for figures in found.stale]
    factors = [weights(found.on_policy)[key] for key in WEIGHTS]
    cells = f"`{name}`", ", ".join(how), *headline(found.on_policy), *stale, *factors
    return line(cells).replace(" +- ", "&nbsp;±")


def line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"


def tables(rows: dict[str, str], shaping: dict[str, str], refused: dict[str, str]) -> str:
    lines = [MARK, "", line(COLUMNS), "|---" * len(COLUMNS) + "|", *filter(None, rows.values())]
    if shaping:
        lines += [
            "",
            "These change only the reward or the tools, and use the objective of another:",
            "",
        ]
    for base in sorted(set(shaping.values())):
        own = (f"`{name}`" for name in shaping if shaping[name] == base)
        lines.append(f"- Of `{base}`: {', '.join(own)}.")
    lines += ["", "The audit refuses a recipe that:", ""]
    for reason in sorted(set(refused.values())):
        own = (f"`{name}`" for name in refused if refused[name] == reason)
        lines.append(f"- {reason.capitalize()}: {', '.join(own)}.")
    return "\n".join(lines) + "\n"


def main(chosen: list[str]) -> None:
    before = PAGE.read_text().partition(MARK)[2].splitlines()
    known = {old.split("`")[1]: old for old in before if old.startswith("| `")}
    refused = {name: reason for name in recipe_names() if (reason := obstacle(name))}
    within = [name for name in recipe_names() if name not in refused]
    shaping = {name: base for name in within if (base := shaped_from(name))}
    rows = {name: known.get(name, "") for name in within if name not in shaping}

    def write() -> None:
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + tables(rows, shaping, refused))

    write()
    for name in rows:
        if not chosen or name in chosen or not rows[name]:
            started = time.process_time()
            rows[name] = row(name)
            write()
            print(f"{name}: {time.process_time() - started:.1f} s of CPU", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
