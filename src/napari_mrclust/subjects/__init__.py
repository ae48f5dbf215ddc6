"""Subject discovery: BIDS datasets, directory layouts and subject lists."""
