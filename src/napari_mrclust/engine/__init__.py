"""Tiling, sampling and lazy maps: the only code that runs dask."""
