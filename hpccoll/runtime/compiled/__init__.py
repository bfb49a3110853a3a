"""The host engine's Numba code. Only the compile server imports it.

An instruction handler returns a `Status`: DONE moves its channel on, and WAITING has the same
instruction tried again later. So a handler changes nothing that a retry would change twice.
"""
