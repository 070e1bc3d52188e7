"""The mathematics of the metrics, on validated blocks."""
