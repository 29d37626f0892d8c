"""On-policy learning: a rollout, its advantages, and some passes over a surrogate."""
