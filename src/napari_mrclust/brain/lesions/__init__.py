"""Lesions and tumours, as candidates for review."""
