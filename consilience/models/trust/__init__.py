"""How far to trust each source: the model, and how it is learned, on plain arrays."""
