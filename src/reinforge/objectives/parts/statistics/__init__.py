"""Parts for `objective.statistics`."""
