"""The built-in parts, with one module or package for each slot."""
