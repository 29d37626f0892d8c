"""Parts for `strategy.batch`."""
