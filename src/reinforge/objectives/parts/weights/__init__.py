"""Parts for `objective.weights`."""
