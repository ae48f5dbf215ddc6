"""Resampling, morphology, and rigid and atlas registration."""
