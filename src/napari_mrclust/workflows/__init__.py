"""The calls that every front end shares."""
