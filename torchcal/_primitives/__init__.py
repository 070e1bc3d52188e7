"""What calibrators and metrics both need."""
