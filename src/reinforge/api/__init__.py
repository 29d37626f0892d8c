"""The public functions behind the commands: `train`, `evaluate`, `export` and the rest."""
