"""Reads a buffer argument by mpi4py's rules. What breaks them raises, and mpi4py then says why."""

import contextlib
import operator
import sys
from typing import Any, NamedTuple

from mpi4py import MPI

BYTE_CODE = "B"
DLPACK_CPU = 1
NATIVE_ORDER = "@<" if sys.byteorder == "little" else "@>!"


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
    address, length, on_device = 0, 0, False
    if owner is not None and owner is not MPI.BOTTOM:
        memory = MPI.buffer.frombuffer(owner, readonly=not must_write)
        address, length = memory.address, memory.nbytes
        code, on_device = _element_of(owner, needs_code=datatype is None)
        datatype = code if datatype is None else datatype
    if not isinstance(datatype, MPI.Datatype):
        datatype = MPI.Datatype.fromcode(datatype)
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


def _fields(spec: Any) -> tuple[Any, Any, Any, Any]:
    """Return the buffer, the count, the displacement and the datatype."""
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
    if isinstance(count, list | tuple):
        count, displacement = count
    return owner, count, displacement, datatype


def _element_of(owner: Any, needs_code: bool) -> tuple[str, bool]:
    """Return the type code of `owner`'s elements, and whether they are on a device."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if isinstance(owner, ndarray):  # some dtypes have no code
        return memoryview(owner).format.lstrip(NATIVE_ORDER) if needs_code else "", False
    try:
        return memoryview(owner).format.lstrip(NATIVE_ORDER), False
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
