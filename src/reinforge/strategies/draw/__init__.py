"""Parts for `strategy.draw`."""
