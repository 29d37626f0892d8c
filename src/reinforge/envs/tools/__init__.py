"""The built-in tools. `--tool` takes the names in each module's `__all__`."""
