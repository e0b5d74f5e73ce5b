"""The two ways to combine messages, and the labelled result."""
