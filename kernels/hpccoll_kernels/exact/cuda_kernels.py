"""The GPU's kernel. Each thread fills a tally of its own, and then adds it to the common one."""

import inspect
from collections.abc import Callable

from numba import cuda, int64, types

from hpccoll_kernels.cuda import compiler
from hpccoll_kernels.cuda.intrinsics import GLOBAL_ADDRESS_SPACE
from hpccoll_kernels.cuda.kernel import inlined
from hpccoll_kernels.cuda.launch import Capability
from hpccoll_kernels.exact import intrinsics
from hpccoll_kernels.exact.arithmetic import Arithmetic, Function
from hpccoll_kernels.exact.tally import Format, words_for


def compile_ptx(formats: tuple[Format, ...], capability: Capability, name: str) -> str:
    """Return the PTX of a kernel called `name`, all of whose parameters are 64-bit integers."""

    def loader(form: Format) -> Function:
        return intrinsics.bits_loader(form, form.itemsize, GLOBAL_ADDRESS_SPACE)

    function = define(formats, loader, intrinsics.atomic_adder(GLOBAL_ADDRESS_SPACE))
    signature = (types.int64,) * len(inspect.signature(function).parameters)
    return compiler.ptx_of(function, signature, capability, name)


def define(
    formats: tuple[Format, ...], loader: Callable[[Format], Function], add_atomically: Function
) -> Callable[..., None]:
    """Return the kernel's Python function. Its last parameters are the three axes of a box."""
    load_x, load_y = loader(formats[0]), loader(formats[-1])
    word_count = words_for(len(formats))

    @inlined
    def read(words: list[int], index: int) -> int:
        return words[index]

    @inlined
    def add(words: list[int], index: int, amount: int) -> None:
        words[index] += amount

    arithmetic = Arithmetic(inlined, add)
    add_term, carry = arithmetic.term_adder(formats), arithmetic.carrier(len(formats), read)

    def add_box(
        tally: int,
        x: int,
        y: int,
        length: int,
        x_step: int,
        y_step: int,
        rows: int,
        x_row: int,
        y_row: int,
        planes: int,
        x_plane: int,
        y_plane: int,
    ) -> None:
        own = cuda.local.array(word_count, int64)
        for word in range(word_count):
            own[word] = 0

        term = cuda.grid(1)
        while term < length * rows * planes:
            plane, row, index = 0, 0, term
            if index >= length:  # a contiguous array is one row, and needs no division
                row, index = index // length, index % length
                plane, row = row // rows, row % rows
            x_bits = load_x(x + plane * x_plane + row * x_row + index * x_step)
            y_bits = load_y(y + plane * y_plane + row * y_row + index * y_step)
            add_term(own, x_bits, y_bits)
            term += cuda.gridsize(1)

        carry(own)
        for word in range(word_count):
            if own[word] != 0:
                add_atomically(tally, word, own[word])

    return add_box
