"""Copies by the packer's tables, and exchanges halos inside a node."""

from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    compiled,
    copy,
    load_acquire,
    store_release,
)
from hpccoll.native.packer_layout import TURNS, Label, Line, Partner, Service, Turn
from hpccoll.native.spans import DONE, MISMATCH, WAITING, copy_payload, engine_at
from hpccoll.transport.mpi.compiled_link import deadline_after, should_go_on

label_at = accessor(Label)
line_at = accessor(Line)
partner_at = accessor(Partner)
service_at = accessor(Service)
turn_at = accessor(Turn)


@compiled
def copy_runs(line: Line) -> None:
    for run in range(line.runs):
        target, source = line.target + run * line.target_step, line.source + run * line.source_step
        copy_payload(target, source, line.run_bytes, False)


@compiled
def copy_elements(line: Line, itemsize: int) -> None:
    target, target_step = line.target, line.target_step
    source, source_step = line.source, line.source_step
    for _ in range(line.runs):
        copy(target, source, itemsize)
        target += target_step
        source += source_step


@compiled
def copy_lines(lines: int, count: int) -> None:
    for index in range(count):
        line = line_at(lines, index)
        # A constant length turns the call of memcpy into one move.
        if line.run_bytes == 4:
            copy_elements(line, 4)
        elif line.run_bytes == 8:
            copy_elements(line, 8)
        elif line.run_bytes == 16:
            copy_elements(line, 16)
        else:
            copy_runs(line)


def copy_table(lines: int, count: int) -> int:
    copy_lines(lines, count)
    return DONE


@compiled
def put_out(service: Service, digest: int) -> None:
    service.runs += 1
    service.arrived = 0
    service.is_under_way = True
    turn = turn_at(service.turns, service.runs % TURNS)
    copy_lines(turn.packing, turn.packing_count)
    for index in range(service.partner_count):
        label = label_at(partner_at(service.partners, index).our_labels, service.runs % TURNS)
        label.digest = digest
        store_release(address_of(label), service.runs)


def serve(address: int, time_slice: int) -> int:
    """Begin a run, or go on with the one under way."""
    service = service_at(address)
    engine = engine_at(service.engine)
    if not service.is_under_way:
        put_out(service, engine.fingerprint.digest)
    deadline = deadline_after(time_slice)
    fruitless = 0
    while service.arrived < service.partner_count:
        partner = partner_at(service.partners, service.arrived)
        label = label_at(partner.their_labels, service.runs % TURNS)
        if load_acquire(address_of(label)) != service.runs:
            fruitless += 1
            if not should_go_on(engine, fruitless, deadline):
                return WAITING
        elif label.digest != engine.fingerprint.digest:
            return MISMATCH
        else:
            service.arrived += 1
    turn = turn_at(service.turns, service.runs % TURNS)
    copy_lines(turn.unpacking, turn.unpacking_count)
    service.is_under_way = False
    return DONE
