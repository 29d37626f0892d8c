"""Parts for `objective.advantage`."""
