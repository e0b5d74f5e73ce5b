"""Distribution shift: lower confidence on rows that are unlike training, and adaptation to a batch of them."""
