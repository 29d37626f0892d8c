"""A learner as one of several ranks, each with a shard of the weights."""
