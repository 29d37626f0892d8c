"""Studies: variants, data sets and seeds, trained alike and compared."""
