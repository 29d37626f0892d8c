"""Parts for `strategy.explore`."""
