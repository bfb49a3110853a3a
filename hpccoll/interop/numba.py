"""Numba's types for groups and plans, and what those offer in compiled code.

A call takes the GIL, boxes its arguments, and makes the same post as Python's. The objects that it
needs come with the handle, so the user's code holds no address, and can be cached.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.errors import NumbaError, TypingError
from numba.np.numpy_support import as_dtype

from hpccoll.arrays.adapt import SCALAR_TYPES, as_python, box
from hpccoll.arrays.buffer import NOTHING
from hpccoll.arrays.dtypes import OPS, REDUCIBLE
from hpccoll.group.calls.numbers import converted, is_number
from hpccoll.group.plan import Plan
from hpccoll.native.post_layout import DECLINED
from hpccoll.schedules.registry import Order

Implementation = Callable[..., Any]

_caught = threading.local()


class _CaughtError(Exception):
    """Numba's `except` would leave an exception of Python's set, so this is raised in its place.

    Numba makes it only if it reaches Python, and making it raises the original.
    """

    def __new__(cls) -> Self:
        raise vars(_caught).pop("error")


def _catch(error: BaseException) -> None:
    _caught.error = error


def _run_in_python(plan: Plan) -> None:
    result, held = plan.run(), vars(plan)["_jit_result"]
    if held is not None and isinstance(result, SCALAR_TYPES):
        held[()] = _fit(result, held.dtype)


def _fit(result: Any, dtype: np.dtype[Any]) -> Any:
    return converted(as_python(result), dtype) if is_number(result) else result


# Compiled code gives indices into this.
OBJECTS: list[Any] = [
    None,
    False,
    NOTHING,
    np.ndarray,
    DECLINED,
    _catch,
    _fit,
    _run_in_python,
    "all_reduce",
    "broadcast",
    "barrier",
    Order.REPRODUCIBLE,
    *OPS,
    "an unknown name",
    *(np.dtype(name) for name in REDUCIBLE.names if name != "bfloat16"),
]
_ADDRESSES = np.array([id(each) for each in OBJECTS], np.int64)
TABLE = _ADDRESSES.ctypes.data
# Part of each type's name, so that code cached against another hpccoll is never loaded.
_SOURCE = Path(__file__).read_bytes() + repr((OPS, REDUCIBLE.names)).encode()
VERSION = hashlib.sha256(_SOURCE).hexdigest()[:12]


def index_of(given: object) -> int:
    """A dtype equals None and some strings, so the types must be the same too."""
    alike = (i for i, each in enumerate(OBJECTS) if type(each) is type(given))
    return next(i for i in alike if OBJECTS[i] is given or OBJECTS[i] == given)


NONE, REPRODUCIBLE, FIRST_OP = map(index_of, (None, Order.REPRODUCIBLE, OPS[0]))
ALL_REDUCE, BROADCAST, BARRIER = map(index_of, ("all_reduce", "broadcast", "barrier"))
UNKNOWN_OP = index_of("an unknown name")
NARROW_FLOATS = (types.float32, types.complex64)  # which round as no number of Python's does


class HandleType(types.Type):  # type: ignore[misc]
    """`members` are the types of the owner's attributes that compiled code reads."""

    def __init__(self, kind: str, **members: Any) -> None:
        self.members = {"_jit_objects": types.int64, **members}
        super().__init__(f"hpccoll.{kind}[{VERSION}, {members}]")


class GroupType(HandleType):
    pass


class PlanType(HandleType):
    """`result` is the type of an array, which may hold the plan's scalar, or of None."""

    def __init__(self, result: Any, is_scalar: bool) -> None:
        self.result, self.is_scalar = result, is_scalar
        kind = "ScalarPlan" if is_scalar else "Plan"
        super().__init__(kind, _jit_attempt=types.pyobject, _jit_result=result)


GROUP = GroupType("ProcessGroup", _post=types.pyobject, rank=types.int64, size=types.int64)


def bind(plan: Plan, result: Any, attempt: Callable[[], object] | None) -> PlanType:
    """Give `plan` what compiled code reads. `attempt` makes its post, or returns `DECLINED`."""
    is_scalar = isinstance(result, SCALAR_TYPES)
    array = box(result) if is_scalar else result
    kind = types.none
    if type(array) is np.ndarray and array.dtype != np.float16:
        with contextlib.suppress(ValueError, NumbaError):
            kind = numba.typeof(array)
    vars(plan).update(
        _jit_objects=TABLE,
        _jit_attempt=attempt or (lambda: DECLINED),
        _jit_result=None if kind is types.none else array,
    )
    return PlanType(kind, is_scalar and kind is not types.none)


class _HandleModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, handle: HandleType) -> None:
        members = [
            ("keeper", types.MemInfoPointer(types.voidptr)),  # holds a reference to `owner`
            ("owner", types.pyobject),
            *((name.lstrip("_"), kind) for name, kind in handle.members.items()),
        ]
        super().__init__(manager, handle, members)


def _unbox(handle_type: HandleType, owner: Any, c: Any) -> Any:
    """`_numba_type_` has made the attributes, so reading them cannot fail."""
    handle = cgutils.create_struct_proxy(handle_type)(c.context, c.builder)
    handle.owner = owner
    handle.keeper = c.pyapi.nrt_meminfo_new_from_pyobject(cgutils.voidptr_t(None), owner)
    for name, kind in handle_type.members.items():
        attribute = c.pyapi.object_getattr_string(owner, name)
        setattr(handle, name.lstrip("_"), c.unbox(kind, attribute).value)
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
for _name in ("rank", "size"):
    extending.make_attribute_wrapper(GroupType, _name, _name)
extending.make_attribute_wrapper(PlanType, "jit_result", "_jit_result")


class _PythonCall:
    """Emits one call of a Python function, under the GIL.

    A failure is returned, and the outermost function raises it: Numba leaks the arguments of
    every function that an exception passes through.
    """

    def __init__(self, context: Any, builder: Any, handle_type: HandleType, handle: Any) -> None:
        self._context, self._builder = context, builder
        self._api = context.get_python_api(builder)
        self._made: list[Any] = []
        self.handle = cgutils.create_struct_proxy(handle_type)(context, builder, handle)
        self._has_failed = cgutils.alloca_once_value(builder, cgutils.false_bit)
        self._exit = builder.append_basic_block()
        self._gil = self._api.gil_ensure()

    def item(self, index: Any) -> Any:
        objects = self._builder.inttoptr(self.handle.jit_objects, self._api.pyobj.as_pointer())
        return self._builder.load(self._builder.gep(objects, [index]))

    def known(self, given: object) -> Any:
        return self.item(cgutils.intp_t(index_of(given)))

    def boxed(self, kind: Any, value: Any) -> Any:
        if isinstance(kind, types.NoneType | types.Omitted):
            return self.known(None)
        if isinstance(kind, types.Array):
            return self._keep(self._boxed_array(kind, value))
        return self._keep(self._api.from_native_value(types.unliteral(kind), value))

    def _boxed_array(self, kind: Any, value: Any) -> Any:
        """Numba's own boxing unpickles the array's type each time, and finds its dtype by name."""
        c_int = cgutils.int32_t
        return self._c_call(
            "NRT_adapt_ndarray_to_python_acqref",
            self._on_stack(value),
            self.known(np.ndarray),
            c_int(kind.ndim),
            c_int(int(kind.mutable)),
            self.known(as_dtype(kind.dtype)),
        )

    def _keep(self, new: Any) -> Any:
        """Fail if there is no new object, and otherwise drop it at the end."""
        with cgutils.if_unlikely(self._builder, cgutils.is_null(self._builder, new)):
            self._catch()
            self._builder.store(cgutils.true_bit, self._has_failed)
            self._leave()
        self._made.append(new)
        return new

    def _catch(self) -> None:
        api, builder = self._api, self._builder
        kind, error, trace = parts = [cgutils.alloca_once(builder, api.pyobj) for _ in range(3)]
        api.err_fetch(kind, error, trace)
        self._c_call("PyErr_NormalizeException", *parts, result=ir.VoidType())
        outcome = api.call_function_objargs(self.known(_catch), [builder.load(error)])
        for each in (outcome, *map(builder.load, parts)):
            api.decref(each)

    def call(self, function: Any, *arguments: Any) -> Any:
        packed = cgutils.pack_array(self._builder, arguments, self._api.pyobj)
        count, no_keywords = cgutils.intp_t(len(arguments)), self._api.get_null_object()
        vector = self._on_stack(packed)
        return self._keep(self._c_call("PyObject_Vectorcall", function, vector, count, no_keywords))

    def _on_stack(self, value: Any) -> Any:
        pointer = cgutils.alloca_once_value(self._builder, value)
        return self._builder.bitcast(pointer, cgutils.voidptr_t)

    def _c_call(self, name: str, *arguments: Any, result: Any = cgutils.voidptr_t) -> Any:
        prototype = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self._builder.module, prototype, name)
        return self._builder.call(function, arguments)

    def number(self, kind: Any, result: Any, like: Any) -> Any:
        """Unbox a result. Python converts one of another class than `like`, or refuses it."""
        api, builder, context = self._api, self._builder, self._context
        is_integer = isinstance(kind, types.Integer)
        wide = types.int64 if is_integer and kind != types.uint64 else kind
        native = api.to_native_value(wide, result)
        narrowed = context.cast(builder, native.value, wide, kind)
        is_alike = builder.icmp_unsigned("==", api.get_type(result), api.get_type(like))
        fits = builder.and_(is_alike, builder.not_(native.is_error))
        if is_integer:
            widened = context.cast(builder, narrowed, kind, wide)
            fits = builder.and_(fits, builder.icmp_unsigned("==", widened, native.value))
        value = cgutils.alloca_once_value(builder, narrowed)
        with builder.if_then(builder.not_(fits)):
            api.err_clear()
            fitted = self.call(self.known(_fit), result, self.known(as_dtype(kind)))
            builder.store(api.to_native_value(kind, fitted).value, value)
            self.drop_last()
        return builder.load(value)

    def drop_last(self) -> None:
        """What a branch has made cannot be dropped after it."""
        self._api.decref(self._made.pop())

    def end(self) -> Any:
        """Return whether it has failed."""
        self._leave()
        self._builder.position_at_end(self._exit)
        return self._builder.load(self._has_failed)

    def _leave(self) -> None:
        for each in self._made:
            self._api.decref(each)
        self._api.gil_release(self._gil)
        self._builder.branch(self._exit)


def _define_post(_typing: Any, group: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
    """`names` are the indices of the collective, the op and the algorithm.

    It gives whether it has failed, and the result if `x` is a number.
    """
    result_type = types.none if isinstance(x, types.Array) else types.unliteral(x)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = cgutils.alloca_once(builder, context.get_value_type(result_type), zfill=True)
        python = _PythonCall(context, builder, group, values[0])
        collective, op, algorithm = map(python.item, cgutils.unpack_tuple(builder, values[1]))
        root_object, x_object, out_object = map(python.boxed, signature.args[2:], values[2:])
        x_object = python.known(NOTHING) if x is types.none else x_object
        arguments = (collective, x_object, out_object, op, root_object, algorithm)
        result = python.call(python.handle.post, *arguments, python.known(False))
        if result_type is not types.none:
            builder.store(python.number(result_type, result, x_object), value)
        return context.make_tuple(builder, outcome, [python.end(), builder.load(value)])

    outcome = types.Tuple([types.boolean, result_type])
    return outcome(group, types.UniTuple(types.int64, len(names)), root, x, out), emit


def _define_run(_typing: Any, plan: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        python = _PythonCall(context, builder, plan, values[0])
        outcome = python.call(python.handle.jit_attempt)
        with builder.if_then(builder.icmp_unsigned("==", outcome, python.known(DECLINED))):
            python.call(python.known(_run_in_python), python.handle.owner)
            python.drop_last()
        return python.end()

    return types.boolean(plan), emit


_post: Any = extending.intrinsic(_define_post)
_run_plan: Any = extending.intrinsic(_define_run)


def _implements(registration: Any) -> Callable[[Implementation], Implementation]:
    """Apply one of Numba's decorators, which would leave the function untyped."""

    def register(definition: Implementation) -> Implementation:
        registration(definition)
        return definition

    return register


@_implements(extending.overload_method(GroupType, "barrier"))
def _barrier(group: Any) -> Implementation:
    def barrier(group: Any) -> None:
        has_failed, _ = _post(group, (BARRIER, NONE, NONE), None, None, None)
        if has_failed:
            raise _CaughtError

    return barrier


@_implements(extending.overload_method(PlanType, "run"))
def _run(plan: Any) -> Implementation:
    def run(plan: Any) -> Any:
        if _run_plan(plan):
            raise _CaughtError
        return plan._jit_result

    def run_for_scalar(plan: Any) -> Any:
        if _run_plan(plan):
            raise _CaughtError
        return plan._jit_result[()]

    return run_for_scalar if plan.is_scalar else run


@_implements(extending.overload_method(GroupType, "all_reduce", prefer_literal=True))
def _all_reduce(
    group: Any, x: Any, op: Any = "sum", out: Any = None, reproducible: Any = False
) -> Implementation:
    def all_reduce(
        group: Any, x: Any, op: Any = "sum", out: Any = None, reproducible: Any = False
    ) -> Any:
        algorithm = REPRODUCIBLE if reproducible else NONE
        has_failed, result = _call(group, (ALL_REDUCE, _op_index(op), algorithm), None, x, out)
        if has_failed:
            raise _CaughtError
        return result

    return all_reduce


@_implements(extending.overload_method(GroupType, "broadcast"))
def _broadcast(group: Any, x: Any, root: Any = 0) -> Implementation:
    if not isinstance(root, int | types.Integer | types.Omitted):
        raise TypingError(f"root must be an integer, not {root}")

    def broadcast(group: Any, x: Any, root: Any = 0) -> Any:
        has_failed, result = _call(group, (BROADCAST, NONE, NONE), np.int64(root), x, None)
        if has_failed:
            raise _CaughtError
        return result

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
        return UNKNOWN_OP  # which `post` refuses

    def known_index(op: Any) -> int:
        return index

    if isinstance(op, types.UnicodeType):
        return look_up
    name = getattr(op, "literal_value", getattr(op, "value", op))
    if not isinstance(name, str) or name.lower() not in OPS:
        raise TypingError(f"in compiled code, op must be one of {', '.join(OPS)}, not {name!r}")
    index = index_of(name.lower())
    return known_index


def _call(group: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
    raise NotImplementedError("only compiled code can call it")


@_implements(extending.overload(_call))
def _define_call(group: Any, names: Any, root: Any, x: Any, out: Any) -> Implementation:
    has_out = not isinstance(out, types.NoneType | types.Omitted)
    element = x.dtype if isinstance(x, types.Array) else types.unliteral(x)
    if not isinstance(element, types.Number | types.Boolean):
        raise TypingError(f"in compiled code, x must be a number or an array of numbers, not {x}")
    if has_out and not (isinstance(x, types.Array) and getattr(out, "dtype", None) == element):
        raise TypingError(f"x and out must be arrays of one dtype, not {x} and {out}")

    def into_out(group: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        return _post(group, names, root, x, out)[0], out

    def in_place(group: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        return _post(group, names, root, x, None)[0], x

    def on_number(group: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        return _post(group, names, root, x, None)

    def on_narrow_float(group: Any, names: Any, root: Any, x: Any, out: Any) -> Any:
        array = np.empty(1, element)
        array[0] = x
        has_failed, _ = _post(group, names, root, array, None)
        return has_failed, array[0]

    if isinstance(x, types.Array):
        return into_out if has_out else in_place
    return on_narrow_float if element in NARROW_FLOATS else on_number
