"""Parts for `strategy.tasks`."""
