"""Tree leaves: segmentation of the blade, and descriptors of its shape, margin, ends and texture."""
