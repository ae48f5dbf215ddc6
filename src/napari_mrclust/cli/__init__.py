"""The mrclust command."""
