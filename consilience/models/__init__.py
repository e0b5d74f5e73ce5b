"""Sources, and the estimators that fuse them."""
