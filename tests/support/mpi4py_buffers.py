"""The ways in which mpi4py lets a buffer be given, drawn at random."""

import array
import ctypes
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

GUARD_BYTES = 32
GUARD = 0xA5
ARRAY_CODES = "bBhHiIlLqQfd"
DLPACK_CODES = "?bBhHiIlLfdFD"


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

    def saved(self):
        """Return a function that puts back what all buffers hold now."""
        views = [memory.values for memory in self._memories] + self._copies
        views = [np.frombuffer(view, np.uint8) for view in views]
        contents = [view.copy() for view in views]

        def restore():
            for view, content in zip(views, contents, strict=True):
                view[:] = content

        return restore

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
        if values.dtype.char in DLPACK_CODES and len(values) > 0:
            choices["typed DLPack"] = lambda: OnlyDLPack(self.hold(values))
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

    def integers(self, numbers):
        containers = {
            "list": lambda: list(numbers),
            "int64s": lambda: np.array(numbers, np.int64),
            "int32s": lambda: np.array(numbers, np.int32),
            "NumPy scalars": lambda: list(np.array(numbers, np.int64)),
            "array of ints": lambda: array.array("i", numbers),
        }
        return self.pick(containers)

    def places(self, spans):
        """Return where each block starts, in any order and with gaps, and the room for all."""
        starts, end = [0] * len(spans), 0
        for rank in self.draw.sample(range(len(spans)), len(spans)):
            starts[rank] = end + self.draw.randrange(3)
            end = starts[rank] + spans[rank]
        return starts, end

    def layout(self, base, count):
        """Return a datatype of `count` of `base`, which lie within its extent."""
        inner = next(n for n in (3, 2, 1) if count % n == 0)
        outer, step = count // inner, base.extent

        def subarray(order):
            shape, part = [outer + 1, 2, inner + 2], [outer, 1, inner]
            return base.Create_subarray(shape, part, [1, 1, self.draw.randrange(3)], order)

        def nested(*makers):
            datatype = base.Dup()
            for make in makers:
                part, datatype = datatype, make(datatype)
                part.Free()
            return datatype

        def backwards():
            """It has a negative stride, and then a lower bound."""
            return nested(
                lambda part: part.Create_vector(outer, inner, -inner - 1),
                lambda part: part.Create_hindexed([1], [-part.lb]),
            )

        def transposed():
            return nested(
                lambda part: part.Create_vector(outer, 1, inner),
                lambda part: part.Create_hvector(inner, 1, step),
            )

        def slabs_of_padded():
            return nested(
                lambda part: part.Create_resized(0, 2 * step),
                lambda part: part.Create_contiguous(inner),
                lambda part: part.Create_subarray([outer + 2], [outer], [1]),
            )

        def deep():
            """More loops than the packer has."""
            twos = (count & -count).bit_length() - 1
            doubling = [lambda part: part.Create_hvector(2, 1, part.extent + step)] * twos
            return nested(*doubling, lambda part: part.Create_contiguous(count >> twos))

        def distributed():
            cyclic, single = [MPI.DISTRIBUTE_CYCLIC], [1]
            return base.Create_darray(2, 1, [2 * count], cyclic, single, [2])

        return self.pick(
            {
                "contiguous": lambda: base.Create_contiguous(count),
                "vector": lambda: base.Create_vector(outer, inner, inner + 1),
                "hvector": lambda: base.Create_hvector(outer, inner, (inner + 2) * step),
                "C subarray": lambda: subarray(MPI.ORDER_C),
                "Fortran subarray": lambda: subarray(MPI.ORDER_F),
                "backwards": backwards,
                "transposed": transposed,
                "slabs of padded": slabs_of_padded,
                "deep": deep,
                "darray": distributed,
                "struct": lambda: MPI.Datatype.Create_struct(
                    [outer] * inner,
                    [-n % inner * outer * step for n in range(inner)],
                    [base] * inner,
                ),
            }
        )

    def vector(self, base, fill, counts, unit, is_read_only=False, may_derive=True):
        """A message of a `v` call. Every count is a multiple of `unit`."""
        datatype = base
        if may_derive and self.draw.random() < 0.5:
            datatype = self.commit(self.layout(base, unit))
            counts = [count // unit for count in counts]
        width = datatype.extent // base.extent
        starts, end = self.places(counts)
        given, displacements = self.integers(counts), self.integers(starts)

        def holder(entries):
            return self.untyped(fill(entries * width), is_read_only)

        choices = {
            "[x, counts, type]": lambda: [holder(sum(counts)), given, datatype],
            "[x, (counts, starts), type]": lambda: [holder(end), (given, displacements), datatype],
            "(x, counts, starts, type)": lambda: (holder(end), (*counts,), displacements, datatype),
            "[x, counts, step, type]": lambda: [
                holder(max(counts) * len(counts)),
                given,
                max(counts),
                datatype,
            ],
        }
        if datatype is base:
            choices["[x, counts]"] = lambda: [self.typed(fill(sum(counts)), is_read_only), given]
        if len(set(counts)) == 1:
            choices["[x, type]"] = lambda: [holder(sum(counts)), datatype]
            choices["[x, count, None, type]"] = lambda: [
                holder(sum(counts)),
                counts[0],
                None,
                datatype,
            ]
        return self.pick(choices)

    def with_types(self, base, fill, counts, unit, is_read_only=False):
        """A message of an `Alltoallw`."""
        items, datatypes, spans = [], [], []
        for count in counts:
            length = self.draw.choice([0, unit, count, count])  # of the datatype, if it is derived
            datatypes.append(self.commit(self.layout(base, length)) if length else base)
            items.append(count // max(length, 1))
            spans.append(items[-1] * datatypes[-1].extent // base.extent)
        starts, end = self.places(spans)
        offsets, given = [start * base.extent for start in starts], self.integers(items)

        def from_bottom():
            address = self.hold(fill(end)).ctypes.data
            placed = [
                self.commit(datatype.Create_hindexed([max(count, 1)], [address + offset]))
                for datatype, count, offset in zip(datatypes, items, offsets, strict=True)
            ]
            return [MPI.BOTTOM, [min(count, 1) for count in items], [0] * len(items), placed]

        def holder():
            return self.untyped(fill(end), is_read_only)

        return self.pick(
            {
                "[x, (counts, offsets), types]": lambda: [holder(), (given, offsets), datatypes],
                "(x, counts, offsets, types)": lambda: (
                    holder(),
                    given,
                    self.integers(offsets),
                    (*datatypes,),
                ),
                "BOTTOM": from_bottom,
            }
        )
