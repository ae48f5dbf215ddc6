"""Reviewing a result: scores, plots, panes and findings."""
