"""Fusion over time: a hidden Markov model of the class and of each source's health, with filtering and smoothing."""
