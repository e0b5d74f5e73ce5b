"""Numba implementations of the batch code in the parent package. Importing any of them imports Numba."""
