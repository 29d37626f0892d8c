"""Parts for `objective.signals`."""
