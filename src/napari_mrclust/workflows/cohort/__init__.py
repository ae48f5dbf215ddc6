"""Batch processing of a cohort: pooled fits, resuming, the table and its review."""
