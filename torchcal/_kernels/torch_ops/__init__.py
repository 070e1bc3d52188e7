"""The back end of torch operations, for every device."""
