"""Exact batch inference on discrete Bayesian networks declared in pgmpy."""
