"""Lays a reduction's operands out in one block of bytes, so that any stray write shows."""

import ctypes

import numpy as np

from hpccoll_kernels import cpu

GUARD_BYTE = 0xA5
SLOT_ALIGNMENT = 256
DIVISOR = 3  # dividing by it differs from multiplying by its reciprocal

CpuKernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


class Arena:
    """The sources, then room for `spare_targets`, each `shifts[i]` bytes past an aligned address.

    `places` holds each operand's offset. Methods take the operands to write to by their number,
    and return what the whole block holds afterwards.
    """

    def __init__(self, case, sources, spare_targets=1, shifts=None):
        self.case = case
        self.sources = sources
        self.count = len(sources[0])
        operand_count = len(sources) + spare_targets
        longest = self.count * max(case.source.itemsize, case.target.itemsize)
        slot = (longest // SLOT_ALIGNMENT + 3) * SLOT_ALIGNMENT
        shifts = shifts or [0] * operand_count
        self.places = [SLOT_ALIGNMENT + i * slot + shifts[i] for i in range(operand_count)]
        self._initial = np.full(SLOT_ALIGNMENT + operand_count * slot, GUARD_BYTE, np.uint8)
        for place, source in zip(self.places, sources, strict=False):
            _write(self._initial, place, source)

    def fresh_memory(self):
        padded = np.empty(self._initial.size + SLOT_ALIGNMENT, np.uint8)
        memory = padded[-padded.ctypes.data % SLOT_ALIGNMENT :][: self._initial.size]
        memory[:] = self._initial
        return memory

    def addresses(self, base, operands):
        return [base + self.places[operand] for operand in operands]

    def source_addresses(self, base):
        return self.addresses(base, range(len(self.sources)))

    def holding(self, result, targets):
        memory = self.fresh_memory()
        for target in targets:
            _write(memory, self.places[target], result)
        return memory

    def after_cpu_kernel(self, targets):
        memory = self.fresh_memory()
        source_list = np.array(self.source_addresses(memory.ctypes.data), np.int64)
        target_list = np.array(self.addresses(memory.ctypes.data, targets), np.int64)
        kernel = CpuKernel(cpu.reduction_kernel(*self.case))
        kernel(
            source_list.ctypes.data,
            len(source_list),
            target_list.ctypes.data,
            len(target_list),
            self.count,
            DIVISOR,
        )
        return memory


def _write(memory, place, array):
    memory[place : place + array.nbytes] = array.view(np.uint8)
