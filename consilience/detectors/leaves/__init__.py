"""Tree leaves: the blade, and descriptors of its shape, margin, ends and surface."""
