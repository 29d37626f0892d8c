"""How Sphinx builds the manual. `make docs` writes the site to build/site."""

import inspect
import pkgutil
import re

from pygments.lexers.special import TextLexer

import reinforge

project = "Reinforge"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["tables.css"]
default_role = "literal"  # as in Markdown
smartquotes = False  # they would turn the two hyphens of a flag into a dash
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"

reinforge.needs.__name__ = "needs"  # or autodoc would show only "alias of PartInfo"


def describe_field(app, kind, name, value, options, lines):
    """A record's field is described by the comment at the end of its line."""
    if kind == "attribute" and not any(lines):
        record, _, field = name.rpartition(".")
        source = inspect.getsource(pkgutil.resolve_name(record))
        lines[:] = re.findall(rf"(?m)^    {field}\b.*?  # (.*)", source)


def setup(app):
    app.add_lexer("csv", TextLexer)
    app.connect("autodoc-process-docstring", describe_field)
