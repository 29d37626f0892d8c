"""How Sphinx builds the manual. `make docs` writes the site to build/site."""

project = "Reinforge"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
html_show_copyright = False
default_role = "literal"  # as in Markdown
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
