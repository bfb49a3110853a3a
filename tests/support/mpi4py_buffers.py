"""The ways in which mpi4py lets a buffer be given, drawn at random."""

import array
import ctypes
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

GUARD_BYTES = 32
GUARD = 0xA5
ARRAY_CODES = "bBhHiIlLqQfd"


class Element(NamedTuple):
    datatype: MPI.Datatype
    dtype: np.dtype

    @classmethod
    def of(cls, code):
        return cls(MPI.Datatype.fromcode(code), np.dtype(code))


class Memory:
    """Values between guard bytes, at any alignment."""

    def __init__(self, values, misalignment=0):
        start = GUARD_BYTES + misalignment
        self._inside = slice(start, start + values.nbytes)
        self._bytes = np.full(self._inside.stop + GUARD_BYTES, GUARD, np.uint8)
        self.values = self._bytes[self._inside].view(values.dtype)
        self.values[:] = values

    def contents(self, is_reduced):
        """A reduction leaves padding and the sign of a complex zero undefined."""
        guards = np.delete(self._bytes, self._inside).tobytes()
        dtype = self.values.dtype
        if is_reduced and dtype.names:
            return guards, self.values.tolist()
        if is_reduced and dtype.char in "gFDG":
            return guards, (self.values.astype(complex) + 0).tobytes()
        return guards, self.values.tobytes()


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


class Buffers:
    """One rank's buffers for one call. `draw` is a `random.Random` of the rank's own."""

    def __init__(self, draw):
        self.draw = draw
        self.story = []  # for a failure's message
        self._memories = []
        self._copies = []
        self._datatypes = []

    def pick(self, choices):
        name = self.draw.choice(list(choices))
        self.story.append(name)
        return choices[name]()

    def hold(self, values, misalignment=0):
        self._memories.append(Memory(values, misalignment))
        return self._memories[-1].values

    def contents(self, is_reduced):
        held = [memory.contents(is_reduced) for memory in self._memories]
        return held + [bytes(copy) for copy in self._copies]

    def commit(self, datatype):
        self._datatypes.append(datatype.Commit())
        return datatype

    def free(self):
        for datatype in self._datatypes:
            datatype.Free()

    def typed(self, values, is_read_only):
        """An object from which mpi4py can tell the datatype."""

        def matrix(order):
            rows = next(n for n in (3, 2, 1) if len(values) % n == 0)
            return self.hold(values).reshape((rows, len(values) // rows), order=order)

        def read_only():
            held = self.hold(values).view()
            held.flags.writeable = False
            return held

        def copy():
            self._copies.append(array.array(values.dtype.char, values.tobytes()))
            return self._copies[-1]

        choices = {
            "ndarray": lambda: self.hold(values),
            "C order": lambda: matrix("C"),
            "Fortran order": lambda: matrix("F"),
            "subclass": lambda: self.hold(values).view(np.recarray),
            "memoryview": lambda: memoryview(self.hold(values)),
        }
        if values.dtype.char in ARRAY_CODES:
            choices["array.array"] = copy
        if len(values) == 1:
            choices["0-d"] = lambda: self.hold(values).reshape(())
        if is_read_only:
            choices["read-only"] = read_only
        if is_read_only and len(values) == 1 and not values.dtype.names:
            choices["NumPy scalar"] = lambda: values[0]
        return self.pick(choices)

    def untyped(self, values, is_read_only):
        """An object that only lends its bytes."""

        def raw():
            return self.hold(values).view(np.uint8)

        def at_address():
            return MPI.buffer.fromaddress(raw().ctypes.data, values.nbytes)

        choices = {
            "typed": lambda: self.typed(values, is_read_only),
            "uint8": raw,
            "ctypes": lambda: (ctypes.c_char * values.nbytes).from_buffer(raw()),
            "MPI.buffer": lambda: MPI.buffer(raw()),
            "address": at_address,
            "DLPack": lambda: OnlyDLPack(raw()),
        }
        if is_read_only:
            choices["bytes"] = values.tobytes
        return self.pick(choices)

    def inferred(self, fill, count, blocks=1, is_read_only=False):
        """A message that names no datatype. `fill(n)` makes n values, and `count` is a block's."""

        def holder(spare=0):
            return self.typed(fill(count * blocks + spare), is_read_only)

        return self.pick(
            {
                "x": holder,
                "[x, None]": lambda: [holder(), None],
                "[x, count]": lambda: [holder(spare=2), count],
                "[x, (count, offset)]": lambda: [holder(spare=3), (count, 2)],
            }
        )

    def explicit(self, datatype, fill, count, blocks=1, is_read_only=False):
        """A message of `datatype`, which may be a typecode."""

        def holder(spare=0):
            return self.untyped(fill(count * blocks + spare), is_read_only)

        choices = {
            "[x, type]": lambda: [holder(), datatype],
            "(x, None, type)": lambda: (holder(), None, datatype),
            "[x, count, type]": lambda: [holder(spare=1), count, datatype],
            "[x, NumPy count, type]": lambda: [holder(), np.int32(count), datatype],
            "[x, (count, offset), type]": lambda: [holder(spare=4), (count, 3), datatype],
            "[x, (None, offset), type]": lambda: [holder(spare=1), (None, 1), datatype],
            "[x, count, offset, type]": lambda: [holder(spare=2), count, 1, datatype],
        }
        if count == 0:
            choices["[None, 0, type]"] = lambda: [None, 0, datatype]
        return self.pick(choices)

    def derived(self, base, fill, count, blocks=1):
        """A message with the type signature of `count` of `base` in each block."""

        def laid_out(datatype, span, items=1):
            """`items` of `datatype` make a block, and each is given `span` elements of room."""
            resized = datatype.Create_resized(0, span * base.extent)
            datatype.Free()
            return [self.hold(fill(span * items * blocks)), items, self.commit(resized)]

        def backwards():
            places = range(count - 1, -1, -1)
            return laid_out(base.Create_indexed_block(1, places), count)

        def rotated():
            return laid_out(base.Create_indexed([count - 1, 1], [1, 0]), count)

        def from_bottom():
            address = self.hold(fill(count * blocks)).ctypes.data
            return [MPI.BOTTOM, 1, self.commit(base.Create_hindexed([count], [address]))]

        def column():
            return laid_out(base.Create_subarray([count, 3], [count, 1], [0, 1]), 3 * count)

        def as_bytes():
            held = self.hold(fill(count * blocks), misalignment=1)
            return [held.view(np.uint8), count * base.size, MPI.PACKED]

        choices = {
            "duplicate": lambda: laid_out(base.Dup(), 1, count),
            "resized": lambda: laid_out(base.Dup(), 2, count),
        }
        if count > 0:  # MPICH fails to match one item of an empty type with no items
            choices |= {
                "contiguous": lambda: laid_out(base.Create_contiguous(count), count + 1),
                "vector": lambda: laid_out(base.Create_vector(count, 1, 2), 2 * count + 1),
                "rotated": rotated,
                "subarray": column,
                "BOTTOM": from_bottom,
                "PACKED": as_bytes,
            }
        if 0 < count < 1000:
            choices["backwards"] = backwards
        return self.pick(choices)
