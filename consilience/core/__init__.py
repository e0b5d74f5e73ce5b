"""Shared foundations: aligned input, chunked execution, compiled kernels, safe file writing and stored records."""
