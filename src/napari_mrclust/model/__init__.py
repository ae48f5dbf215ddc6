"""A fitted model, its edits, and the maps that it gives on a scan."""
