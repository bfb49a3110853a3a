"""The host engine's Numba code. It is imported only when the compile cache is cold.

An instruction handler returns a `Status`: DONE moves its lane on, and WAITING has the same
instruction tried again later. So a handler changes nothing that a retry would change twice.
"""
