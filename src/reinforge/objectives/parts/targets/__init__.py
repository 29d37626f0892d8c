"""Parts for `objective.targets`."""
