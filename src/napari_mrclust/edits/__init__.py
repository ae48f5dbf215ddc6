"""Edits of a result: each module has a family's call records, steps and logic."""
