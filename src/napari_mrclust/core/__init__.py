"""Volumes, grids, records, errors and the jit decorator."""
