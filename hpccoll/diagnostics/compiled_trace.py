"""Writes trace records. Each goes straight to the kernel, so it outlives a killed process."""

from hpccoll.diagnostics import trace_format
from hpccoll.diagnostics.trace_format import RECORD_BYTES, STOPPED, Pen
from hpccoll.native.intrinsics import accessor, address_of, c_function, compiled, load, now
from hpccoll.native.layout import Engine
from hpccoll.native.spans import RAGGED, program_at

CALL_BEGIN = trace_format.Kind.CALL_BEGIN.value
CALL_END = trace_format.Kind.CALL_END.value

pen_at = accessor(Pen)
sink_at = accessor(trace_format.Sink)
perror = c_function("perror")
write = c_function("write")


def append(sink_address: int, address: int, nbytes: int) -> int:
    """Add bytes to the file. The first failure is reported, and ends the trace."""
    sink = sink_at(sink_address)
    # After a short write, the next one fails and gives the reason.
    while nbytes > 0 and sink.descriptor != STOPPED:
        written = write(sink.descriptor, address, nbytes)
        if written > 0:
            address += written
            nbytes -= written
        elif sink.descriptor != STOPPED:  # or another thread has said it
            sink.descriptor = STOPPED
            perror(sink.warning)
    return 0


_append = compiled(append)


@compiled
def emit(pen: Pen, kind: int, nbytes: int) -> None:
    pen.record.kind = kind
    pen.record.nbytes = nbytes
    pen.record.time = now()
    _append(pen.sink, address_of(pen.record), RECORD_BYTES)


@compiled
def trace_numbered(engine: Engine, kind: int, nbytes: int) -> None:
    """Record that the latest call begins or ends. `engine.trace` must not be 0."""
    pen = pen_at(engine.trace)
    pen.record.number = engine.fingerprint.number
    pen.record.signature = engine.fingerprint.signature
    emit(pen, kind, nbytes)


@compiled
def trace_call(engine: Engine, kind: int) -> None:
    program = program_at(engine.program)
    if program.runs_elsewhere:
        return
    nbytes = engine.fingerprint.nbytes
    if program.cutting == RAGGED:  # the ranks share no length, so take what this one sends
        nbytes = load(program.input_bounds, engine.size) * program.itemsize
    trace_numbered(engine, kind, nbytes)


@compiled
def trace_message(pen_address: int, kind: int, peer: int, tag: int, nbytes: int) -> None:
    """Messages have no numbers: for one direction, peer and tag, they begin and end in order."""
    pen = pen_at(pen_address)
    pen.record.peer = peer
    pen.record.tag = tag
    emit(pen, kind, nbytes)
