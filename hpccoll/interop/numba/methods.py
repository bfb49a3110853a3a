"""Numba's types for groups and plans, and what those offer in compiled code."""

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.errors import NumbaError, TypingError
from numba.np.numpy_support import as_dtype

from hpccoll.arrays.dtypes import OPS
from hpccoll.group.calls import numbers
from hpccoll.interop.numba import layout
from hpccoll.interop.numba.entry_points import (
    FIRST_RECORD,
    NAMES,
    NUMBER_TYPES,
    TO_SETTLE,
    UNKNOWN_OP,
    WRONG_SIZE,
    index_of,
)
from hpccoll.interop.numba.layout import PREPARED, RAISED, EntryPoint, JitCall
from hpccoll.native import post_layout
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.post_layout import INTEGER, INTEGER_LIMIT, NO_ROOT, UNSETTLED
from hpccoll.schedules.registry import Order

_WORD = ir.IntType(64)


def _version() -> str:
    """Part of each type's name, so that code cached against another hpccoll is never loaded."""
    digest = hashlib.sha256(repr(NAMES).encode())
    layouts = [Path(layout.__file__), Path(post_layout.__file__)]
    for path in [*layouts, *sorted(Path(__file__).parent.glob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


VERSION = _version()


class HandleType(types.Type):  # type: ignore[misc]
    """`result` is the type of the array in which a plan leaves its result."""

    def __init__(self, kind: str, result: Any = types.none, is_scalar: bool = False) -> None:
        self.result = result
        self.is_scalar = is_scalar
        super().__init__(f"hpccoll.{kind}[{VERSION}, {result}, {is_scalar}]")


class GroupType(HandleType):
    pass


class PlanType(HandleType):
    pass


GROUP = GroupType("ProcessGroup")


class _HandleModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, handle: HandleType) -> None:
        members = [
            ("keeper", types.MemInfoPointer(types.voidptr)),  # holds a reference to `owner`
            ("owner", types.pyobject),
            ("entry_point", types.int64),
            ("result", handle.result),
        ]
        super().__init__(manager, handle, members)


def _unbox(handle_type: HandleType, owner: Any, c: Any) -> Any:
    """`_numba_type_` has made the attributes, so reading them cannot fail."""
    handle = cgutils.create_struct_proxy(handle_type)(c.context, c.builder)
    handle.owner = owner
    handle.keeper = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), owner)
    for member, kind in (("entry_point", types.int64), ("result", handle_type.result)):
        attribute = c.pyapi.object_getattr_string(owner, f"_jit_{member}")
        setattr(handle, member, c.unbox(kind, attribute).value)
        c.pyapi.decref(attribute)
    return extending.NativeValue(handle._getvalue(), is_error=c.pyapi.c_api_error())


def _box(handle_type: HandleType, value: Any, c: Any) -> Any:
    owner = cgutils.create_struct_proxy(handle_type)(c.context, c.builder, value).owner
    c.pyapi.incref(owner)
    c.context.nrt.decref(c.builder, handle_type, value)
    return owner


for _kind in (GroupType, PlanType):
    extending.register_model(_kind)(_HandleModel)
    extending.unbox(_kind)(_unbox)
    extending.box(_kind)(_box)
    extending.make_attribute_wrapper(_kind, "entry_point", "_entry_point")
extending.make_attribute_wrapper(PlanType, "result", "_result")

RANK_OFFSET, SIZE_OFFSET, SCALAR_OFFSET, NUMBER_OFFSET, _FUNCTION_OFFSET = (
    getattr(EntryPoint, field).offset for field in ("rank", "size", "scalar", "number", "function")
)


def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _WORD.as_pointer()))


def _word_at(_typing: Any, _address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _load(builder, arguments[0])

    return types.int64(types.int64), emit


def _pointer_to(_typing: Any, _address: Any, like: Any) -> Any:
    pointer = types.CPointer(types.unliteral(like))

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, like), emit


def _jit_call(_typing: Any, _entry_point: Any, _fields: Any, arrays: Any) -> Any:
    """Make a call from the fields of a `JitCall`. If it raises, `arrays` are never freed."""
    fields_type = types.UniTuple(
        types.int64, ctypes.sizeof(JitCall) // ctypes.sizeof(ctypes.c_int64)
    )

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        entry_point, fields, kept = arguments
        jit_call = builder.ptrtoint(cgutils.alloca_once_value(builder, fields), _WORD)
        address = _load(builder, builder.add(entry_point, _WORD(_FUNCTION_OFFSET)))
        function = builder.inttoptr(address, ir.FunctionType(_WORD, [_WORD, _WORD]).as_pointer())
        status = builder.call(function, [entry_point, jit_call])
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", status, _WORD(RAISED))):
            context.nrt.incref(builder, arrays, kept)  # MPI or a peer may still be using them
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.int64, fields_type, arrays), emit


word_at: Any = extending.intrinsic(_word_at)
pointer_to: Any = extending.intrinsic(_pointer_to)
jit_call: Any = extending.intrinsic(_jit_call)


__all__ = ["GROUP", "can_return", "type_of_plan"]

Implementation = Callable[..., Any]

NONE, ALL_REDUCE, BROADCAST = map(index_of, (None, "all_reduce", "broadcast"))
REPRODUCIBLE = index_of(Order.REPRODUCIBLE)
FIRST_OP = index_of(OPS[0])
SCALAR_TYPES = (types.Number, types.Boolean)


def can_return(result: Any) -> bool:
    if type(result) is not np.ndarray or result.dtype == np.float16:
        return False
    try:
        numba.typeof(result)
    except (ValueError, NumbaError):
        return False
    return True


def type_of_plan(result: Any, is_scalar: bool) -> PlanType:
    return PlanType("Plan", numba.typeof(result), is_scalar)


def _implements(registration: Any) -> Callable[[Implementation], Implementation]:
    """Apply one of Numba's decorators, which would leave the function untyped."""

    def register(definition: Implementation) -> Implementation:
        registration(definition)
        return definition

    return register


@_implements(extending.overload_attribute(GroupType, "rank"))
def _rank(group: Any) -> Implementation:
    def rank(group: Any) -> Any:
        return word_at(group._entry_point + RANK_OFFSET)

    return rank


@_implements(extending.overload_attribute(GroupType, "size"))
def _size(group: Any) -> Implementation:
    def size(group: Any) -> Any:
        return word_at(group._entry_point + SIZE_OFFSET)

    return size


@_implements(extending.register_jitable)
def _run_prepared(entry_point: int) -> None:
    jit_call(entry_point, (PREPARED, NONE, NONE, NONE, NO_ROOT, 0, 0, 0, 0), None)


@_implements(extending.overload_method(GroupType, "barrier"))
def _barrier(group: Any) -> Implementation:
    def barrier(group: Any) -> None:
        _run_prepared(group._entry_point)

    return barrier


@_implements(extending.overload_method(PlanType, "run"))
def _run(plan: Any) -> Implementation:
    def run(plan: Any) -> Any:
        _run_prepared(plan._entry_point)
        return plan._result

    def run_for_scalar(plan: Any) -> Any:
        _run_prepared(plan._entry_point)
        return plan._result[()]

    return run_for_scalar if plan.is_scalar else run


@_implements(extending.overload_method(GroupType, "all_reduce", prefer_literal=True))
def _all_reduce(
    group: Any, x: Any, op: Any = "sum", out: Any = None, reproducible: Any = False
) -> Implementation:
    def all_reduce(
        group: Any, x: Any, op: Any = "sum", out: Any = None, reproducible: Any = False
    ) -> Any:
        algorithm = REPRODUCIBLE if reproducible else NONE
        return _call(group._entry_point, (ALL_REDUCE, _op_index(op), algorithm), NO_ROOT, x, out)

    return all_reduce


@_implements(extending.overload_method(GroupType, "broadcast"))
def _broadcast(group: Any, x: Any, root: Any = 0) -> Implementation:
    if not isinstance(root, int | types.Integer | types.Omitted):
        raise TypingError(f"root must be an integer, not {root}")

    def broadcast(group: Any, x: Any, root: Any = 0) -> Any:
        return _call(group._entry_point, (BROADCAST, NONE, NONE), np.int64(root), x, None)

    return broadcast


def _op_index(op: Any) -> int:
    raise NotImplementedError("only compiled code can call it")


@_implements(extending.overload(_op_index, prefer_literal=True))
def _define_op_index(op: Any) -> Implementation:
    def look_up(op: Any) -> int:
        name = op.lower()
        for index, known in enumerate(OPS):
            if name == known:
                return FIRST_OP + index
        return UNKNOWN_OP  # which the general path refuses

    def known_index(op: Any) -> int:
        return index

    if isinstance(op, types.UnicodeType):
        return look_up
    name = getattr(op, "literal_value", getattr(op, "value", op))
    if not isinstance(name, str) or name.lower() not in OPS:
        raise TypingError(f"in compiled code, op must be one of {', '.join(OPS)}, not {name!r}")
    index = index_of(name.lower())
    return known_index


def _call(entry_point: int, names: Any, root: Any, x: Any, out: Any) -> Any:
    raise NotImplementedError("only compiled code can call it")


@_implements(extending.overload(_call))
def _define_call(entry_point: Any, names: Any, root: Any, x: Any, out: Any) -> Implementation:
    """`names` are the indices of the collective, the op and the algorithm."""
    has_out = not isinstance(out, types.NoneType | types.Omitted)
    element = x.dtype if isinstance(x, types.Array) else types.unliteral(x)
    if not isinstance(element, SCALAR_TYPES):
        raise TypingError(f"in compiled code, x must be a number or an array of numbers, not {x}")
    if has_out and not (isinstance(x, types.Array) and getattr(out, "dtype", None) == element):
        raise TypingError(f"x and out must be arrays of one dtype, not {x} and {out}")
    dtype = index_of(as_dtype(element))
    result = out if has_out else x
    is_writable = int(result.mutable if isinstance(result, types.Array) else True)
    if isinstance(x, types.Array) and not (x.aligned and result.aligned):
        raise TypingError("in compiled code, arrays must be aligned")

    def on_scalar(entry_point: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        address = entry_point + SCALAR_OFFSET
        box = pointer_to(address, x)
        box[0] = x
        jit_call(entry_point, (*names, dtype, root, address, address, 1, is_writable), None)
        return box[0]

    def in_place(entry_point: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        dense = np.ascontiguousarray(x)
        address = np.int64(dense.ctypes.data)
        jit_call(entry_point, (*names, dtype, root, address, address, x.size, is_writable), dense)
        _copy_back(x, dense)
        return x

    def into_out(entry_point: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        if out.size != x.size:  # the general path refuses it, so that it takes its number
            jit_call(entry_point, (WRONG_SIZE, NONE, NONE, NONE, NO_ROOT, 0, 0, 0, 0), None)
        dense, dense_out = np.ascontiguousarray(x), np.ascontiguousarray(out)
        source, target = np.int64(dense.ctypes.data), np.int64(dense_out.ctypes.data)
        fields = (*names, dtype, root, source, target, x.size, is_writable)
        jit_call(entry_point, fields, (dense, dense_out))
        _copy_back(out, dense_out)
        return out

    if isinstance(x, types.Array):
        return into_out if has_out else in_place
    return _on_number(as_dtype(element)) if as_dtype(element).type in numbers.KINDS else on_scalar


def _on_number(dtype: np.dtype[Any]) -> Implementation:
    """It takes part as a number of Python's, and then has to fit its own type again."""
    python_type = type(np.zeros((), dtype).item())
    own_kinds = numbers.KINDS[python_type]
    record_dtype, scalar_dtype = FIRST_RECORD + NUMBER_TYPES.index(python_type), index_of(dtype)
    element, is_whole = dtype.type, python_type in (bool, int)
    stored = np.uint8 if python_type is bool else element  # Numba has no pointers to bools

    def write_whole(address: int, x: Any) -> None:
        words, floats = pointer_to(address, 0), pointer_to(address, 0.0)
        words[0], floats[1], floats[2] = np.int64(x), np.float64(x), 0.0
        words[3] = own_kinds | (UNSETTLED if abs(floats[1]) >= INTEGER_LIMIT else 0)

    def read_whole(address: int) -> tuple[Any, bool]:
        words = pointer_to(address, 0)
        result = element(words[0])
        is_same = np.int64(result) == words[0] and (result > 0) == (words[0] > 0)
        return result, is_same and words[3] | INTEGER == own_kinds | INTEGER

    def write_fractional(address: int, x: Any) -> None:
        words, floats = pointer_to(address, 0), pointer_to(address, 0.0)
        words[0], floats[1], floats[2], words[3] = 0, x.real, x.imag, own_kinds

    def read_fractional(address: int) -> tuple[Any, bool]:
        result = pointer_to(address + WORD_BYTES, element(0))[0]
        return result, pointer_to(address, 0)[3] | INTEGER == own_kinds | INTEGER

    write = extending.register_jitable(write_whole if is_whole else write_fractional)
    read = extending.register_jitable(read_whole if is_whole else read_fractional)

    def on_number(entry_point: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        record = entry_point + NUMBER_OFFSET
        write(record, x)
        jit_call(entry_point, (*names, record_dtype, root, record, record, 1, 1), None)
        result, is_settled = read(record)
        if is_settled:
            return result
        scalar = pointer_to(entry_point + SCALAR_OFFSET, stored(0))
        scalar[0] = x
        jit_call(
            entry_point, (*names, record_dtype, root, record, scalar_dtype, TO_SETTLE, 1), None
        )
        return element(scalar[0])

    return on_number


def _copy_back(array: Any, dense: Any) -> None:
    raise NotImplementedError("only compiled code can call it")


@_implements(extending.overload(_copy_back))
def _define_copy_back(array: Any, dense: Any) -> Implementation:
    def copy_back(array: Any, dense: Any) -> None:
        if array.ctypes.data != dense.ctypes.data:
            for index in np.ndindex(array.shape):  # a slice assignment takes seconds to compile
                array[index] = dense[index]

    def nothing(array: Any, dense: Any) -> None:
        pass

    return copy_back if array.mutable and array.layout != "C" else nothing
