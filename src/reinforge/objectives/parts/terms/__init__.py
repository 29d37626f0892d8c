"""Parts for `objective.terms`."""
