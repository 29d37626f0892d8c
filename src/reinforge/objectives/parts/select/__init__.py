"""Parts for `objective.select`."""
