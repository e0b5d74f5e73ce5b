"""Further questions to a fitted model: the worth of each source, drift, sets and intervals."""
