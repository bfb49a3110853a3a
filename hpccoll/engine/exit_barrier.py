"""Where all of a job's ranks meet as they exit, whichever of their groups are closed or broken."""

from enum import IntEnum

from mpi4py import MPI


class Tag(IntEnum):
    ARRIVED = 0
    CRASHED = 1
    CLEANED_UP = 2


class ExitBarrier:
    """Making one is collective. Its messages are empty: the tag says it all."""

    def __init__(self) -> None:
        # Unlike `Dup`, `Split` does not call the copy callbacks of the program's attributes.
        self._comm = MPI.Intracomm(MPI.COMM_WORLD).Split()
        self.predecessor = (self._comm.rank - 1) % self._comm.size
        self._requests: list[MPI.Request] = []
        self._from_predecessor: MPI.Request | None = None
        self._cleaning_up: set[int] = set()

    def have_all_arrived(self) -> bool:
        """The first call is this rank's arrival."""
        if self._from_predecessor is None:
            comm = self._comm
            arrival = comm.Irecv(bytearray(), self.predecessor, Tag.ARRIVED)
            self._send(Tag.ARRIVED, (comm.rank + 1) % comm.size)
            self._requests += [arrival, comm.Ibarrier()]
            self._from_predecessor = arrival
        return MPI.Request.Testall(self._requests)

    def has_predecessor_arrived(self) -> bool:
        return self._from_predecessor is not None and self._from_predecessor.Get_status()

    def tell_all(self, tag: Tag) -> None:
        for peer in range(self._comm.size):
            if peer != self._comm.rank:
                self._send(tag, peer)

    def is_another_cleaning_up(self) -> bool:
        """Return whether a rank that has crashed has yet to finish its exit handlers."""
        status = MPI.Status()
        while message := self._comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
            message.Recv(bytearray())
            if status.tag == Tag.CRASHED:
                self._cleaning_up.add(status.source)
            elif status.tag == Tag.CLEANED_UP:
                self._cleaning_up.discard(status.source)
        return bool(self._cleaning_up)

    def _send(self, tag: Tag, peer: int) -> None:
        self._requests.append(self._comm.Isend(b"", peer, tag))
