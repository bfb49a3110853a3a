"""The tables by which compiled code packs strided arrays, and exchanges halos inside a node."""

import ctypes

from hpccoll.native.layout import struct

TURNS = 2


@struct
class Line(ctypes.Structure):
    """Evenly spaced runs of bytes to copy."""

    target: int
    source: int
    target_step: int
    source_step: int
    runs: int
    run_bytes: int


@struct
class Loop(ctypes.Structure):
    """One level of a walk through a strided array."""

    length: int
    stride: int
    index: int


@struct
class Label(ctypes.Structure):
    run: int  # written last, with release order
    digest: int  # of the sender's calls up to this one


@struct
class Partner(ctypes.Structure):
    our_labels: int
    their_labels: int


@struct
class Turn(ctypes.Structure):
    """Two tables of `Line`."""

    packing: int
    packing_count: int
    unpacking: int
    unpacking_count: int


@struct
class Service(ctypes.Structure):
    engine: int
    turns: int
    partners: int
    partner_count: int
    runs: int  # that have begun
    is_under_way: int
    arrived: int  # how many partners, from the first, are known to have laid out this run's tray
