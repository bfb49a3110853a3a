"""Moves bytes between two ranks."""
