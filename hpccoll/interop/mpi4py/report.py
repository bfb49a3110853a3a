"""Counts, weighs and times this process's communication, if asked to. It does not start MPI.

It wraps methods from outside, so the calls themselves know nothing of it.
"""

import contextlib
import dataclasses
import functools
import inspect
import pickle
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from hpccoll.interop.mpi4py import calls, messages
from hpccoll.interop.mpi4py.layout import Method, Pickling
from hpccoll.interop.mpi4py.state import State

StateFor = Callable[[Any, Any], State]

TAKEN_OVER = ""  # in place of a reason for passing a call on
NEVER = "never taken over"
NOT_NUMBERS = "the op is the program's own, or the objects are no plain numbers"

COMMUNICATING = re.compile(
    r"""i?(
        [bsrp]?send | m?recv | precv | sendrecv(_replace)? | m?probe | barrier | bcast | (ex)?scan
        | (neighbor_)?(all)?gatherv? | scatterv? | (neighbor_)?alltoall[vw]?
        | (all)?reduce(_scatter(_block)?)? | (wait|test|start)(all|any|some)?
        | r?(put|get|accumulate|get_accumulate) | fetch_and_op | compare_and_swap
        | fence | post | complete | (un)?lock(_all)? | flush(_local)?(_all)?
    )(_init)?""",
    re.IGNORECASE | re.VERBOSE,
)
WITH_FLAGS = re.compile("test|waitany|waitsome")  # they return a tuple that ends in the objects
BUFFER_PARAMETERS = ("sendbuf", "recvbuf", "buf", "origin")
OBJECT_PARAMETERS = ("sendobj", "obj")
OTHER_CLASSES = (MPI.Request, MPI.Prequest, MPI.Message, MPI.Win)
# By the lower-case names of their blocking and non-blocking forms.
METHOD_OF_NAME = {prefix + each.name.lower(): each for each in Method for prefix in ("", "i")}


@dataclasses.dataclass
class Totals:
    calls: int = 0
    nbytes: int = 0
    seconds: float = 0


is_enabled = False
_started = 0.0
_totals: defaultdict[tuple[str, str], Totals] = defaultdict(Totals)  # by call and reason
_stand_ins: dict[type, type] = {}
_lock = threading.RLock()


def enable() -> None:
    """Call it before any communicator is accelerated."""
    global is_enabled, _started
    is_enabled, _started = True, time.perf_counter()
    for original in OTHER_CLASSES:
        members = {"__module__": original.__module__, "__doc__": original.__doc__}
        stand_in = _stand_ins[original] = _StandIn(original.__name__, (original,), members)
        time_methods(stand_in, prefix=f"{original.__name__}.")
        setattr(MPI, original.__name__, stand_in)


class _StandIn(type):
    """mpi4py's classes cannot be changed, so subclasses take their names and their instances."""

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if cls in _stand_ins.values():
            return issubclass(subclass, cls.__bases__)
        return super().__subclasscheck__(subclass)


def time_methods(kind: type, state_for: StateFor | None = None, prefix: str = "") -> None:
    for name in filter(COMMUNICATING.fullmatch, dir(kind)):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, classmethod):
            setattr(kind, name, classmethod(_timed(member.__func__, prefix + name, None)))
        else:
            setattr(kind, name, _timed(member, prefix + name, state_for))


def _timed(function: Callable[..., Any], name: str, state_for: StateFor | None) -> Any:
    parameters = inspect.signature(function).parameters
    defaults = {
        key: each.default for key, each in parameters.items() if each.default is not each.empty
    }
    method = Method.Barrier if name == "barrier" else getattr(Method, name, None)
    method = Pickling.__members__.get(name, method)

    @functools.wraps(function)
    def timed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("hpccoll."):
            return function(self, *args, **kwargs)
        state = state_for(self, method) if state_for and method is not None else None
        reason = state.reason_for(method) if state and method is not None else NEVER
        start = time.perf_counter()
        result = function(self, *args, **kwargs)
        seconds = time.perf_counter() - start
        given = defaults | dict(zip(parameters, (self, *args), strict=False)) | kwargs
        nbytes, refusal = _examine(name, self, given, result)
        if state and isinstance(method, Pickling) and state.has_passed_on:
            refusal = NOT_NUMBERS
        with _lock:
            totals = _totals[name, reason if reason is NEVER else refusal or reason]
            totals.calls += 1
            totals.nbytes += nbytes
            totals.seconds += seconds
        stand_in = _stand_ins.get(type(result))
        return stand_in(result) if stand_in else result

    return timed


def _examine(name: str, comm: Any, given: dict[str, Any], result: Any) -> tuple[int, str]:
    """Return the bytes of a call that has been made, and what in its arguments stops hpccoll."""
    if name.rpartition(".")[-1].islower():
        sent = [given[key] for key in OBJECT_PARAMETERS if key in given]
        received = result[-1] if WITH_FLAGS.search(name) else result
        return 0 if "probe" in name else max(map(_pickled_bytes, [*sent, received])), ""
    specs = [given[key] for key in BUFFER_PARAMETERS if key in given]
    method, refusal = METHOD_OF_NAME.get(name.lower().removesuffix("_init")), ""
    if method is not None and specs and comm.is_intra:
        root = given.get("root", given.get("recvcounts"))
        x, out = specs[0], specs[-1]
        call = calls.examine(method, x, out, given.get("op"), root, comm.rank, comm.size)
        if not isinstance(call, str):
            sides = ([call.sent], [call.received], call.outgoing, call.incoming)
            return max(sum(each.nbytes for each in side if each) for side in sides), ""
        refusal = call
    return max(map(_message_bytes, specs), default=0), refusal


def _message_bytes(spec: Any) -> int:
    """One with counts for each neighbour is taken whole, and one that mpi4py ignores as empty."""
    for each in (spec, [messages.owner_of(spec), MPI.BYTE]):
        with contextlib.suppress(Exception):
            return messages.read(each, must_write=False).nbytes
    return 0


class _ByteCounter:
    nbytes = 0

    def write(self, content: Any) -> None:
        self.nbytes += memoryview(content).nbytes


def _pickled_bytes(obj: Any) -> int:
    counter = _ByteCounter()
    if obj is not None:
        with contextlib.suppress(Exception):  # a request, or an object that mpi4py ignores
            pickle.dump(obj, counter, pickle.HIGHEST_PROTOCOL)
    return counter.nbytes


def lines() -> list[str]:
    """Return a row for each call and outcome, the longest first, and then their sum."""
    with _lock:
        rows = sorted(_totals.items(), key=lambda row: -row[1].seconds)
    width = max((len(name) for (name, _), _ in rows), default=0)
    table = [f"{'call':{width}} {'count':>9} {'bytes':>15} {'seconds':>10}  made by"]
    for (name, reason), (count, nbytes, seconds) in (
        (key, dataclasses.astuple(totals)) for key, totals in rows
    ):
        maker = f"MPI: {reason}" if reason else "hpccoll"
        table.append(f"{name:{width}} {count:9} {nbytes:15} {seconds:10.4f}  {maker}")
    in_all = sum(totals.seconds for _, totals in rows)
    in_ours = sum(totals.seconds for (_, reason), totals in rows if reason == TAKEN_OVER)
    elapsed = time.perf_counter() - _started
    return [*table, f"{in_all:.3f} of {elapsed:.3f} s in these calls, {in_ours:.3f} s in hpccoll's"]
