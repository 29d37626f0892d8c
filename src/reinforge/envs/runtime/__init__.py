"""One episode of many turns: its environment, its state and where its code runs."""
