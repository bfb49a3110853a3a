"""Algorithms of two levels: inside the nodes, and between them."""
