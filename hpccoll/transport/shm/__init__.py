"""The link between the ranks of one node."""
