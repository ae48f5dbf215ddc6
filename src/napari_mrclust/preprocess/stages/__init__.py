"""One module for each preprocessing stage, with its estimator."""
