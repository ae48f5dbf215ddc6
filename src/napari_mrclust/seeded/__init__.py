"""Segmentation of one object from foreground and background seeds."""
