"""The on-policy scheme: a rollout, its advantages, and some passes over a surrogate."""
