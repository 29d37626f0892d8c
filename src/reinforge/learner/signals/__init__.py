"""Computing the per-token values that an objective asks of the models."""
