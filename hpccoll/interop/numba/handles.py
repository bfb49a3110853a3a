"""Numba's types for groups and plans, and the intrinsics that reach their C entry points."""

import ctypes
import hashlib
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from hpccoll.interop.numba import layout
from hpccoll.interop.numba.entry_points import NAMES
from hpccoll.interop.numba.layout import RAISED, EntryPoint, JitCall
from hpccoll.native import number_layout

_WORD = ir.IntType(64)


def _version() -> str:
    """Part of each type's name, so that code cached against another hpccoll is never loaded."""
    digest = hashlib.sha256(repr(NAMES).encode())
    layouts = [Path(layout.__file__), Path(number_layout.__file__)]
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
