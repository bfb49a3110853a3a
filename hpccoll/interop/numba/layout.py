"""The memory through which a user's compiled code calls a group or a plan."""

import ctypes

from hpccoll.native.layout import struct
from hpccoll.native.post_layout import Number

PREPARED = -1  # in place of a collective: the entry point's own barrier or plan
RAISED = -1  # in place of a status: a Python exception is set


@struct
class JitCall(ctypes.Structure):
    """One call. Its names are indices into the entry point's table of Python objects."""

    collective: int
    op: int
    algorithm: int
    dtype: int
    root: int
    source: int
    target: int
    elements: int
    is_writable: int


@struct
class EntryPoint(ctypes.Structure):
    function: int  # `interop/numba/compiled.py`'s. As data, it lets the user's code be cached.
    entry: int
    rank: int
    size: int
    names: int
    fallback: int  # a Python function, for whatever the compiled entry leaves undone

    post: int  # the builtin that may decline
    posted: int  # its arguments for the barrier or the plan, as a tuple, or 0
    declined: int

    status: int  # for the fallback, as is the call
    jit_call: JitCall
    scalar: ctypes.c_int64 * 2  # type: ignore[valid-type]  # in the caller's own type
    number: Number  # the same, as it is reduced
