"""Parsing of the input: the readings, labels, groups and weights, and settings given per class or per source."""
