"""Jobs that combine calibrators and metrics."""
