"""Identity documents: the page, what is on it, and the measurements made of that."""
