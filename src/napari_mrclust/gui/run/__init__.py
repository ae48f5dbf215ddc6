"""The Cluster dock: selecting inputs, running methods and saving results."""
