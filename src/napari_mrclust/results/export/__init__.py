"""Export labels, class names and colours in the formats of other programs."""
