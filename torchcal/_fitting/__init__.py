"""Turn sums into parameters."""
