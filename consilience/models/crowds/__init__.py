"""Learning about raters from their agreement, on plain arrays. Crowds and columns of votes both use it."""
