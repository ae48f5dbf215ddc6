"""Save a result to a directory, and load it again."""
