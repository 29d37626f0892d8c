"""The built-in environments. `--env` takes the names in each module's `__all__`."""
