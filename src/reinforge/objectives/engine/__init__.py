"""Runs an objective's parts in order, from a batch to the loss of each update."""
