"""Image recognition: match a query image against a codebook of labelled images."""
