"""Models and results as netCDF4 files. docs/reference/storage.md describes the format."""
