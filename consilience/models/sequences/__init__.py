"""Fusion over time, on plain arrays: the fitted chain, one step of its filter, and sweeps over many rows."""
