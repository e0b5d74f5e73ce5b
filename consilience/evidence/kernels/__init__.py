"""The compiled twins of the batch code one folder up. Importing any of them imports Numba."""
