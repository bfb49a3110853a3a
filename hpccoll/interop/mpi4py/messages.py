"""Reads buffer arguments by mpi4py's rules. Whatever it raises, mpi4py would refuse too."""

import contextlib
import itertools
import operator
import sys
from typing import Any, NamedTuple

from mpi4py import MPI

BYTE_CODE = "B"
DLPACK_CPU = 1
NATIVE_ORDER = "@<" if sys.byteorder == "little" else "@>!"

# The type codes and buffer formats that have been met. Compiled code reads these.
datatype_of_code: dict[str, MPI.Datatype] = {}
datatype_of_format: dict[str, MPI.Datatype] = {}


class Message(NamedTuple):
    owner: Any
    address: int
    entries: int  # in each block
    blocks: int
    datatype: MPI.Datatype
    block_bytes: int  # of the type signature
    on_device: bool

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def is_dense(self) -> bool:
        """Whether its bytes lie in host memory just as they travel."""
        return bool(self.address) and not self.on_device and _is_dense(self.datatype)

    def part(self, first: int, entries: int) -> "Message":
        """Return one block, which starts at the entry `first`."""
        address, nbytes = self.address + first * self.datatype.extent, entries * self.datatype.size
        return self._replace(address=address, entries=entries, blocks=1, block_bytes=nbytes)

    def spec(self) -> list[Any]:
        """Describe all blocks to mpi4py."""
        memory = MPI.buffer.fromaddress(self.address, 0) if self.address else MPI.BOTTOM
        return [memory, self.entries * self.blocks, self.datatype]


def is_in_place(sendbuf: object) -> bool:
    """`IN_PLACE` is also a buffer, so it may be given with a datatype, which is then ignored."""
    if isinstance(sendbuf, list | tuple) and sendbuf and sendbuf[0] is MPI.IN_PLACE:
        _, count, displacement, datatype = _fields(sendbuf)
        read([b"", count, displacement, datatype], must_write=False)
        return True
    return sendbuf is MPI.IN_PLACE or sendbuf is None


def read(spec: Any, *, must_write: bool, blocks: int = 1) -> Message:
    owner, count, displacement, datatype = _fields(spec)
    if owner is MPI.IN_PLACE:
        raise ValueError("this buffer cannot be in place")
    address, length, on_device, is_inferred = 0, 0, False, datatype is None
    if owner is not None and owner is not MPI.BOTTOM:
        memory = MPI.buffer.frombuffer(owner, readonly=not must_write)
        address, length = memory.address, memory.nbytes
        code, on_device = _element_of(owner, needs_code=is_inferred)
        datatype = code if is_inferred else datatype
    if not isinstance(datatype, MPI.Datatype):
        datatype = _datatype_of(datatype, is_inferred)
    if not datatype:  # MPI would report it to a handler that may end the job
        raise ValueError("the datatype is null")

    extent = datatype.extent
    if displacement is not None and (displacement := operator.index(displacement)):
        if displacement < 0 or not 0 < displacement * extent <= length:
            raise ValueError("the displacement is out of bounds")
        address, length = address + displacement * extent, length - displacement * extent
    if count is None:
        count, remainder = divmod(length, extent * blocks) if length else (0, 0)
        if remainder:
            raise ValueError("the buffer is not a whole number of blocks")
    count = operator.index(count)
    if count < 0 or (count and owner is None):
        raise ValueError("the count is out of bounds")
    return Message(owner, address, count, blocks, datatype, count * datatype.size, on_device)


def _datatype_of(code: Any, is_format: bool) -> MPI.Datatype:
    """A buffer's format may begin with a byte order, which a type code may not."""
    datatype = MPI.Datatype.fromcode(code.lstrip(NATIVE_ORDER) if is_format else code)
    (datatype_of_format if is_format else datatype_of_code)[code] = datatype
    return datatype


def _fields(spec: Any, pair: Any = list | tuple) -> tuple[Any, Any, Any, Any]:
    """Return the buffer, the count, the displacement and the datatype.

    A count of the type `pair` includes the displacement.
    """
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    displacement = datatype = None
    if len(spec) == 2:
        owner, count = spec
        if isinstance(count, MPI.Datatype | str):
            count, datatype = None, count
    elif len(spec) == 3:
        owner, count, datatype = spec
    else:
        owner, count, displacement, datatype = spec
        return owner, count, displacement, datatype
    if isinstance(count, pair):
        count, displacement = count
    return owner, count, displacement, datatype


def _element_of(owner: Any, needs_code: bool) -> tuple[str, bool]:
    """Return the type code of `owner`'s elements, and whether they are on a device."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if isinstance(owner, ndarray):  # some dtypes have no code
        return memoryview(owner).format if needs_code else "", False
    try:
        return memoryview(owner).format, False
    except (BufferError, TypeError, ValueError):
        pass
    if interface := _cuda_interface_of(owner):
        return _code_of(interface["typestr"]) if needs_code else "", True
    on_device = owner.__dlpack_device__()[0] != DLPACK_CPU
    return _dlpack_code(owner, on_device) if needs_code else "", on_device


def _cuda_interface_of(owner: Any) -> Any:
    """torch raises for a dtype that only DLPack can describe."""
    try:
        return owner.__cuda_array_interface__
    except Exception:
        return None


def _dlpack_code(owner: Any, on_device: bool) -> str:
    import numpy as np

    if not on_device:
        with contextlib.suppress(BufferError, RuntimeError):
            return np.from_dlpack(owner).dtype.char
    # NumPy cannot import it, but libraries name their dtypes as NumPy does.
    name = str(getattr(owner, "dtype", "")).rpartition(".")[-1]
    if name == "complex32":
        raise TypeError("MPI has no datatype for pairs of halves")
    return _code_of(name)


def _code_of(dtype_name: str) -> str:
    """mpi4py sends a foreign array as bytes unless its numbers are of NumPy's own kinds."""
    import numpy as np

    try:
        dtype = np.dtype(dtype_name)
    except TypeError:
        return BYTE_CODE
    if not dtype.isnative:
        raise BufferError("the byte order is not native")
    return dtype.char if issubclass(dtype.type, np.number | np.bool) else BYTE_CODE


def _is_dense(datatype: MPI.Datatype) -> bool:
    if datatype.is_predefined:
        return datatype.size == datatype.extent
    if datatype.combiner not in (MPI.COMBINER_CONTIGUOUS, MPI.COMBINER_DUP):
        return False
    *_, (element,) = datatype.Get_contents()
    try:
        return _is_dense(element)
    finally:
        if not element.is_predefined:
            element.Free()


def read_equal(spec: Any, must_write: bool, size: int) -> list[Message]:
    whole = read(spec, must_write=must_write, blocks=size)
    return [whole.part(rank * whole.entries, whole.entries) for rank in range(size)]


def read_vector(spec: Any, must_write: bool, size: int) -> list[Message]:
    owner, counts, displacements, datatype = _fields(spec, pair=tuple)
    whole = read([owner, None if counts is None else 0, None, datatype], must_write=must_write)
    if counts is None:
        share, extra = divmod(whole.entries, size)
        counts = [share + (rank < extra) for rank in range(size)]
    counts = integers([counts] * size if _is_integer(counts) else counts, size)
    if displacements is None:
        displacements = list(itertools.accumulate(counts[:-1], initial=0))
    elif _is_integer(displacements):
        displacements = [rank * operator.index(displacements) for rank in range(size)]
    starts = integers(displacements, size, may_be_negative=True)
    return list(map(whole.part, starts, counts))


def read_with_types(spec: Any, must_write: bool, size: int) -> list[Message]:
    owner, *places, datatypes = spec
    counts, offsets = places[0] if len(places) == 1 else places or (None, None)
    if counts is None and offsets is None and owner is not MPI.BOTTOM:
        counts, offsets = [1] * size, [0] * size
    if owner is None or len(datatypes) != size:
        raise ValueError("there must be a buffer, and a datatype for each rank")
    whole, messages = read([owner, 0, MPI.BYTE], must_write=must_write), []
    offsets = integers(offsets, size, may_be_negative=True)
    for count, offset, datatype in zip(integers(counts, size), offsets, datatypes, strict=True):
        if not isinstance(datatype, MPI.Datatype) or (count and not datatype):
            raise TypeError("that is no datatype")
        placed = whole._replace(address=whole.address + offset, datatype=datatype or MPI.BYTE)
        messages.append(placed.part(0, count))
    return messages


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def integer_of(value: Any) -> int:
    """For a root, or one of many counts, mpi4py takes whatever number converts to an int."""
    if not (hasattr(value, "__int__") or hasattr(value, "__index__")):
        raise TypeError("that is no number")
    return int(value)


def integers(values: Any, size: int, may_be_negative: bool = False) -> list[int]:
    numbers = [integer_of(value) for value in values]
    if len(numbers) != size or (min(numbers) < 0 and not may_be_negative):
        raise ValueError("there must be a count for each rank")
    return numbers


def owner_of(spec: Any) -> Any:
    return spec[0] if isinstance(spec, (list, tuple)) and spec else spec


def is_on_device(owner: Any) -> bool:
    """Tell it of an object that has no buffer protocol."""
    if hasattr(owner, "__dlpack_device__"):
        return bool(owner.__dlpack_device__()[0] != DLPACK_CPU)
    return bool(_cuda_interface_of(owner))
