"""The tables by which compiled code packs strided arrays, and exchanges them with neighbours."""

import ctypes

from hpccoll.native.layout import Program, struct

TURNS = 2


@struct
class Line(ctypes.Structure):
    """Runs of bytes to copy. On each side they are evenly spaced, or at listed offsets."""

    target: int
    source: int
    target_step: int
    source_step: int
    runs: int
    run_bytes: int
    target_offsets: int  # an array, or 0
    source_offsets: int
    kernel: int  # combines each run into its target, instead of copying it
    itemsize: int
    divisor: int  # if not 0, the kernel reads only the target, and divides it by this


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
    rank: int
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
class Neighbourhood(ctypes.Structure):
    """All that one rank does in an exchange with its neighbours."""

    advance: int  # the function that does it
    entry: int
    program: Program  # an empty one, which gives the call its number
    sent_bytes: int
    turns: int
    partners: int  # the neighbours that shared memory reaches
    partner_count: int
    transfers: int  # to and from each of the others, in turn
    transfer_count: int
    stays: int  # as in a `Transfer`
    # For each ndarray: its object, data, dtype and number of axes, then its shape and strides.
    watched: int
    watched_count: int

    runs: int  # that have begun
    is_under_way: int
    arrived: int  # how many partners, from the first, are known to have filled this run's buffer
