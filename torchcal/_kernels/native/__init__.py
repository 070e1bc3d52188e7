"""The back end in C, for CPUs."""
