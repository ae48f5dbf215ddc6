"""The pipeline of stages that estimates each scan's properties before a fit."""
