"""Fusion over time: recordings, the chain of class and health, its learning, filters, streams, export and check."""
