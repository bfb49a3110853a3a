"""Turns whatever a user passes into one description of a buffer, and names dtypes and ops."""
