"""Scores a validation and keeps its history. Only `lightning/` imports a framework."""
