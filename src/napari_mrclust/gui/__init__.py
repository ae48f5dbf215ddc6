"""The docks: the only code that uses Qt."""
