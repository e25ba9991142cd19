"""Jobs: one call of a handler, with its options, attempts and outcome."""
