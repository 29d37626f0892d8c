"""Parts for `objective.credit`."""
