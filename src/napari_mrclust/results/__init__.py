"""`Result`, and the functions that score, edit, save, load and export it."""
