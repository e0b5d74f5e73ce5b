"""Dependence between sources: extra factors of the network (terms), and declared structures."""
