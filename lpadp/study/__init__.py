"""Method choice and comparisons."""
