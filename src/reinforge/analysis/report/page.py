"""From a template to one file, with its style and script inside it."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from reinforge.analysis.charts import PALETTE, short
from reinforge.runs.progress import duration, printable


def render(template: str, scripts: Sequence[str], **content: Any) -> str:
    """Every value is escaped, unless the template marks it `safe`: charts and JSON alone."""
    assets = resources.files(__package__) / "assets"
    script = "".join((assets / name).read_text(encoding="utf-8") for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"duration": duration, "printable": printable, "short": _short}
    return pages.get_template(template).render(
        script=script, script_digest=digest, palette=PALETTE, **content
    )


def _short(value: float | None) -> str:
    return "\N{EN DASH}" if value is None or value != value else short(value)
