"""The exchange with neighbours. Like the loop, it is resumable. See `runtime/messages.py`."""

from hpccoll.diagnostics.compiled_trace import CALL_BEGIN, CALL_END, trace_numbered
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    call,
    compiled,
    load_acquire,
    store_release,
)
from hpccoll.native.layout import ONE_TRY, ONLY_SPIN, Engine, Status
from hpccoll.native.message_layout import TURNS, Label, Neighbourhood, Partner, Turn
from hpccoll.native.packer import run_table
from hpccoll.native.spans import DONE, MISMATCH, WAITING, engine_at
from hpccoll.runtime.compiled.entry import entry_at
from hpccoll.transport.compiled_messages import HELD, TO_RECEIVE, TO_SEND, context_at, transfer_at
from hpccoll.transport.mpi.compiled_link import deadline_after, should_go_on

OP_RAISED = Status.OP_RAISED.value

label_at = accessor(Label)
neighbourhood_at = accessor(Neighbourhood)
partner_at = accessor(Partner)
turn_at = accessor(Turn)


@compiled
def begin(plan: Neighbourhood, engine: Engine) -> None:
    run = entry_at(plan.entry).run
    call(run, address_of(engine), address_of(plan.program), 0, 0, 0, ONLY_SPIN)
    if engine.trace != 0:
        trace_numbered(engine, CALL_BEGIN, plan.sent_bytes)
    plan.runs += 1
    plan.arrived = 0
    plan.is_under_way = True
    turn, digest = turn_at(plan.turns, plan.runs % TURNS), engine.fingerprint.digest
    run_table(turn.packing, turn.packing_count)
    for index in range(plan.partner_count):
        label = label_at(partner_at(plan.partners, index).our_labels, plan.runs % TURNS)
        label.digest = digest
        store_release(address_of(label), plan.runs)
    # A payload is taken only if its envelope has the expected dtype. With the call's digest in
    # that place, none is taken from a rank whose calls have differed.
    for index in range(plan.transfer_count):
        transfer = transfer_at(plan.transfers, index)
        transfer.envelope.dtype = transfer.dtype = digest
        transfer.stays = plan.stays
        transfer.phase = TO_RECEIVE if index % 2 else TO_SEND


@compiled
def poll_transfers(plan: Neighbourhood, engine: Engine) -> int:
    outcome = DONE
    for index in range(plan.transfer_count):
        transfer = transfer_at(plan.transfers, index)
        progress = transfer.progress
        status = call(context_at(transfer.context).advance, address_of(transfer), ONE_TRY)
        engine.progress += transfer.progress - progress
        if transfer.phase == HELD:
            engine.culprit = transfer.peer
            return MISMATCH
        if status == WAITING:
            outcome = WAITING
        elif status != DONE:
            return status
    return outcome


@compiled
def poll_partners(plan: Neighbourhood, engine: Engine) -> int:
    while plan.arrived < plan.partner_count:
        partner = partner_at(plan.partners, plan.arrived)
        label = label_at(partner.their_labels, plan.runs % TURNS)
        if load_acquire(address_of(label)) != plan.runs:
            return WAITING
        if label.digest != engine.fingerprint.digest:
            engine.culprit = partner.rank
            return MISMATCH
        plan.arrived += 1
        engine.progress += 1
    return DONE


def advance(address: int, time_slice: int) -> int:
    """Begin a run, or go on with the one under way."""
    plan = neighbourhood_at(address)
    engine = engine_at(entry_at(plan.entry).engine)
    if not plan.is_under_way:
        begin(plan, engine)
    deadline = deadline_after(time_slice)
    fruitless = 0
    while True:
        progress = engine.progress
        status = max(poll_transfers(plan, engine), poll_partners(plan, engine))  # the worse
        if status == DONE:
            break
        fruitless = fruitless + 1 if engine.progress == progress else 0
        if status != WAITING or not should_go_on(engine, fruitless, deadline):
            return status
    turn = turn_at(plan.turns, plan.runs % TURNS)
    if not run_table(turn.unpacking, turn.unpacking_count):
        return OP_RAISED
    plan.is_under_way = False
    if engine.trace != 0:
        trace_numbered(engine, CALL_END, 0)
    return DONE
