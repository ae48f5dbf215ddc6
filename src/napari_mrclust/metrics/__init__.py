"""Scores and measurements of a segmentation."""
