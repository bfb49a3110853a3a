"""The algorithms of one level."""
