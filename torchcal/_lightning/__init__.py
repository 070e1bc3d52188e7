"""The Lightning callback and what it needs."""
