"""Generation of basis functions, as new columns of the LP."""
