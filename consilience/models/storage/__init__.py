"""Models and results as netCDF4 files. docs/storage.md describes the format."""
