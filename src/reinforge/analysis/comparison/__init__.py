"""Statistics across runs: which method is better, if the runs can tell."""
