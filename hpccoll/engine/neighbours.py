"""A collective in which each rank swaps one message with each of a few others.

It takes its turn and its number among the group's collectives, but travels as point-to-point
messages, so its cost does not depend on the group's size.
"""

import ctypes
from collections.abc import Sequence

from hpccoll.engine import machine_code
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.host import HostEngine
from hpccoll.engine.host_call import failure
from hpccoll.engine.layout import Status
from hpccoll.engine.message_layout import LAST_TAG, Phase, Trait
from hpccoll.engine.operation import Operation
from hpccoll.engine.polling import poll
from hpccoll.engine.scheduler import NANOSECONDS
from hpccoll.errors import MismatchError

TAG = LAST_TAG + 1  # which no user can give
AT_ONCE = 1  # nanoseconds of patience
# Looking up an enum's member takes as long as a short copy.
DONE, WAITING = Status.DONE.value, Status.WAITING.value
IDLE, HELD = Phase.IDLE.value, Phase.HELD.value
TO_SEND, TO_RECEIVE = Phase.TO_SEND.value, Phase.TO_RECEIVE.value

_AdvanceFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


def out_of_step(host: HostEngine, name: str, peer: int) -> MismatchError:
    return MismatchError(
        f"ranks disagree about call {host.state.fingerprint.number}, or one before it: rank "
        f"{host.rank} runs {name}, but rank {peer} runs another plan, or has made other calls first"
    )


class Swap:
    """The two messages, of one length, between this rank and `peer`."""

    def __init__(self, endpoint: Endpoint, peer: int, nbytes: int, on_device: bool) -> None:
        fields = {"peer": peer, "tag": TAG, "nbytes": nbytes, "stop": nbytes}
        self.outgoing = endpoint.post_office.new_transfer(**fields)
        self.incoming = endpoint.post_office.new_transfer(**fields)
        self.envelope = self.outgoing.envelope
        self.envelope.nbytes = nbytes
        self.envelope.traits = Trait.ON_DEVICE if on_device else Trait.NONE
        self.addresses = ctypes.addressof(self.outgoing), ctypes.addressof(self.incoming)

    def aim(self, source: int, target: int) -> None:
        self.outgoing.address, self.incoming.address = source, target


class NeighbourCall(Operation):
    """It can be begun again once it is done."""

    def __init__(self, endpoint: Endpoint, swaps: Sequence[Swap], name: str) -> None:
        self._host = endpoint.host
        self._fingerprint = endpoint.host.state.fingerprint  # a view, of the latest call's
        self._swaps = swaps
        self._name = name
        self._unfinished: Sequence[Swap] = ()
        self._advance = _AdvanceFunction(machine_code.transfers_address())

    def begin(self, stays: bool) -> None:
        """The call must have its number. `stays` promises that this rank waits for it."""
        # A payload is taken only if its envelope has the expected dtype. With the call's digest
        # in that place, none is taken from a rank whose calls have differed.
        digest = self._fingerprint.digest
        for swap in self._swaps:
            outgoing, incoming = swap.outgoing, swap.incoming
            swap.envelope.dtype = incoming.dtype = digest
            outgoing.stays = incoming.stays = stays
            outgoing.phase, incoming.phase = TO_SEND, TO_RECEIVE
        self._unfinished = self._swaps

    def advance(self, patience: float) -> bool:
        if len(self._unfinished) == 1:
            return self._advance_swap(self._unfinished[0], int(patience * NANOSECONDS))
        return poll(self._try_each, patience)

    def _try_each(self) -> bool:
        self._unfinished = [s for s in self._unfinished if not self._advance_swap(s, AT_ONCE)]
        return not self._unfinished

    def _advance_swap(self, swap: Swap, nanoseconds: int) -> bool:
        status = self._advance(*swap.addresses, nanoseconds)
        if status not in (DONE, WAITING):
            raise failure(self._host, status)
        if swap.incoming.phase == HELD:
            raise out_of_step(self._host, self._name, swap.incoming.peer)
        return bool(status == DONE)

    def progress(self) -> int:
        return sum(swap.outgoing.progress + swap.incoming.progress for swap in self._swaps)

    def awaited(self) -> set[int]:
        transfers = [each for swap in self._swaps for each in (swap.outgoing, swap.incoming)]
        return {transfer.peer for transfer in transfers if transfer.phase != IDLE}
