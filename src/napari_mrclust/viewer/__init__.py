"""Volumes and results as napari layers, and back."""
