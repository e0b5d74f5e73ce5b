"""Raters, in a `Crowd` or as columns of votes: learning from their agreement, describing them, and their posterior."""
