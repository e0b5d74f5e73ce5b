"""What a fusion learns beyond each source by itself: further leaves, and edges among the sources."""
