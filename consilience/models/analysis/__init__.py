"""Analyses of a fitted model: each source's value, drift, conformal sets and credible intervals."""
