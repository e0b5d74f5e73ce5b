"""Models of raters, in a `Crowd` or as columns of votes: Dawid-Skene EM, the opinion pool, and rater posteriors."""
