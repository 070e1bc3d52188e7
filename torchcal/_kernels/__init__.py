"""Turn a block of rows into a few sums."""
