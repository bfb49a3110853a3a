"""Copies all that a function refers to, digests it, and makes new functions of the copy."""

import builtins
import dis
import enum
import hashlib
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

ARITHMETIC_OPTIONS = {"fastmath": False, "error_model": "python"}  # with their defaults
OTHER_OPTIONS = ("boundscheck", "inline")
MOST_REMEMBERED = 1024


class Jit(NamedTuple):
    options: dict[str, Any]
    local_types: dict[str, Any]
    signatures: list[Any]  # if the user has allowed no others

    def arithmetic(self) -> str:
        """Spell out all that can change a result."""
        options = [self.options.get(name, usual) for name, usual in ARITHMETIC_OPTIONS.items()]
        options = [sorted(each) if isinstance(each, set) else each for each in options]
        return repr((options, self.local_types, self.signatures))


class Overload(NamedTuple):
    chooser: FunctionType  # given the arguments' types, it returns an implementation
    options: dict[str, Any]


UNDECORATED = Jit({}, {}, [])


def undecorate(value: Any) -> tuple[FunctionType, Jit] | None:
    """Return the Python function behind `value`, unless its machine code is final."""
    if isinstance(value, FunctionType):
        return value, UNDECORATED
    kind = type(value)
    if not kind.__module__.startswith("numba"):
        return None
    if kind.__name__ == "DUFunc" and not value._frozen:
        return value.__wrapped__, Jit({"error_model": "numpy"}, {}, [])
    if not isinstance(getattr(value, "py_func", None), FunctionType):
        return None
    given = getattr(value, "targetoptions", {})
    names = (*ARITHMETIC_OPTIONS, *OTHER_OPTIONS)
    options = {name: given[name] for name in names if given.get(name) is not None}
    signatures = [] if getattr(value, "_can_compile", True) else list(value.nopython_signatures)
    return value.py_func, Jit(options, dict(getattr(value, "locals", {})), signatures)


def overloads_of(function: FunctionType) -> list[Overload]:
    """Return those of `numba.extending.overload` and `register_jitable`."""
    templates = sys.modules.get("numba.core.typing.templates")
    if templates is None:
        return []
    registry = templates.builtin_registry
    return _search(function, registry, len(registry.globals))


@lru_cache(MOST_REMEMBERED)
def _search(function: FunctionType, registry: Any, _length: int) -> list[Overload]:
    types = [kind for value, kind in registry.globals if value is function]
    templates = [template for kind in types for template in getattr(kind, "templates", ())]
    return [_overload(template) for template in templates if hasattr(template, "_overload_func")]


def _overload(template: Any) -> Overload:
    options = {
        "jit_options": template._jit_options,
        "strict": template._strict,
        "inline": template._inline.value,
        "prefer_literal": template.prefer_literal,
    }
    return Overload(template._overload_func, options | template.metadata)


ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")

Path = tuple[str, ...]  # `a.b.c` is ("a", "b", "c")


class References(NamedTuple):
    globals: list[Path]
    cells: list[Path]
    attributes: list[str]  # of anything


@lru_cache(MOST_REMEMBERED)
def references_of(code: CodeType) -> References:
    paths: dict[str, list[list[str]]] = {"LOAD_GLOBAL": [], "LOAD_DEREF": []}
    attributes: list[str] = []
    path: list[str] = []
    for instruction in _instructions(code):
        if instruction.opname in ATTRIBUTE_LOADS:
            attributes.append(instruction.argval)
            path.append(instruction.argval)
        elif instruction.opname in paths:
            path = [instruction.argval]
            paths[instruction.opname].append(path)
        elif instruction.opname != "EXTENDED_ARG":
            path = []
    global_paths, cell_paths = (list(dict.fromkeys(map(tuple, each))) for each in paths.values())
    return References(global_paths, cell_paths, attributes)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Inner functions and comprehensions are included."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


# Numba knows their members by identity, and a program does not change them.
LIBRARIES = ("cmath", "llvmlite", "math", "numba", "numpy", "operator", "random")
PLAIN_TYPES = (type(None), type(...), bool, str, bytes, range, slice, np.dtype)


@dataclass(eq=False)
class FrozenFunction:
    code: CodeType
    jit: Jit
    globals: dict[str, Any] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)
    overloads: list[tuple["FrozenFunction", dict[str, Any]]] = field(default_factory=list)
    is_chooser: bool = False  # of an overload, which Numba runs as Python


@dataclass(eq=False)
class FrozenModule:
    name: str
    attributes: dict[str, Any] = field(default_factory=dict)


class Snapshot:
    """Of `function`, the functions that it calls, and the data that any of them reads.

    Attributes:
        root: A `FrozenFunction`, or `function` itself if that is not written in Python.
        digest: The same in every process whose function has the same code and data.
        key: Tells this snapshot from all others in this process, as long as it lives.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._hash = hashlib.sha256()
        self._identities: list[object] = []
        self._objects: list[object] = []  # or others could take their identities
        self._frozen: dict[int, Any] = {}  # by the original's identity
        self._attribute_names: list[str] = []
        self._passed_modules: list[ModuleType] = []
        self.root = self._freeze(function)
        self._finish_passed_modules()
        self.digest = self._hash.digest()
        self.key = (self.digest, *self._identities)

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _freeze(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            self._note("member", value.name)
            self._freeze(type(value))
        elif isinstance(value, np.ndarray | np.generic):
            return self._freeze_array(value)
        elif isinstance(value, PLAIN_TYPES):
            self._note(value)
        elif isinstance(value, int):
            self._note("int", hex(value))
        elif isinstance(value, float | complex):  # by bits, since a subnormal may print as zero
            self._note(isinstance(value, float), struct.pack("dd", value.real, value.imag))
        elif isinstance(value, tuple):
            self._note("tuple", len(value), getattr(value, "_fields", None))
            return like(value, [self._freeze(item) for item in value])
        elif isinstance(value, frozenset):
            self._note("set", sorted(map(repr, value)))
        elif isinstance(value, CodeType):
            self._note_code(value)
        elif isinstance(value, ModuleType) and not _is_library(value.__name__):
            self._passed_modules.append(value)
            return self._freeze_module(value)
        elif (found := undecorate(value)) and not _is_library(found[0].__globals__.get("__name__")):
            return self._freeze_function(value, *found)
        else:
            self._note_object(value)
        return value

    def _freeze_array(self, value: Any) -> Any:
        copy = value.copy()
        self._note(isinstance(value, np.ndarray), str(value.dtype), value.shape)
        for part in _without_padding(np.asarray(copy)):
            self._hash.update(b"" if part.dtype.hasobject else part.tobytes())
        return copy

    def _note_code(self, code: CodeType) -> None:
        """Its name, file and lines are left out."""
        arguments = code.co_argcount, code.co_kwonlyargcount
        self._note(code.co_code, code.co_exceptiontable, code.co_names, arguments)
        self._freeze(code.co_consts)

    def _note_object(self, value: Any) -> None:
        """Other ranks can know it only by name."""
        self._identities.append(id(value))
        self._objects.append(value)
        is_numba_type = type(value).__module__.startswith("numba.core.types")
        name = str(value) if is_numba_type else getattr(value, "__name__", None)
        self._note(type(value).__name__, getattr(value, "__module__", None), name)
        if isinstance(value, enum.EnumType):
            members: dict[str, enum.Enum] = dict(value.__members__)
            self._freeze(tuple((name, member.value) for name, member in members.items()))
        elif type(value).__name__ in ("CFunc", "DUFunc"):
            self._freeze(value.__wrapped__)

    def _freeze_function(self, original: Any, function: FunctionType, jit: Jit) -> Any:
        if id(original) in self._frozen:
            self._note("again", list(self._frozen).index(id(original)))
            return self._frozen[id(original)]
        code = function.__code__
        frozen = self._frozen[id(original)] = FrozenFunction(code, jit)
        self._identities += [code.co_name, repr(jit.options)]
        self._note("function", jit.arithmetic())
        self._note_code(code)

        references = references_of(code)
        self._attribute_names += references.attributes
        for path in references.globals:
            is_global = path[0] in function.__globals__
            namespace = function.__globals__ if is_global else vars(builtins)
            self._follow(path, namespace, frozen.globals)
        cells = dict(_cells_of(function))
        for path in references.cells:
            self._follow(path, cells, frozen.cells)
        frozen.defaults = self._freeze(function.__defaults__ or ())
        keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
        frozen.keyword_defaults = dict(self._freeze(keyword_defaults))
        for chooser, options in overloads_of(original):
            self._note("overload", options["jit_options"].get("fastmath", False))
            frozen_chooser = self._freeze_function(chooser, chooser, jit)
            frozen_chooser.is_chooser = True
            frozen.overloads.append((frozen_chooser, options))
        return frozen

    def _follow(self, path: Path, namespace: dict[str, Any], copies: dict[str, Any]) -> None:
        """Of a module, take only the attribute that is read: the others may differ by rank."""
        name, *rest = path
        self._note(name in namespace)
        if name not in namespace:
            return  # Numba will say so
        value = namespace[name]
        if rest and isinstance(value, ModuleType) and not _is_library(value.__name__):
            module = copies[name] = self._freeze_module(value)
            members = {rest[0]: getattr(value, rest[0])} if hasattr(value, rest[0]) else {}
            self._follow(tuple(rest), members, module.attributes)
        elif name not in copies or isinstance(value, ModuleType):
            copies[name] = self._freeze(value)

    def _freeze_module(self, module: ModuleType) -> FrozenModule:
        frozen: FrozenModule = self._frozen.setdefault(id(module), FrozenModule(module.__name__))
        self._note("module", list(self._frozen).index(id(module)))
        return frozen

    def _finish_passed_modules(self) -> None:
        """A module that is passed around may be asked for any attribute that any function reads."""
        while missing := [
            (module, name)
            for module in self._passed_modules
            for name in self._attribute_names
            if name in vars(module) and name not in self._frozen[id(module)].attributes
        ]:
            for module, name in dict.fromkeys(missing):
                self._note(name)
                self._frozen[id(module)].attributes[name] = self._freeze(vars(module)[name])


def like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """Return `items` as a tuple, which is a named one if `original` is."""
    return original._make(items) if hasattr(original, "_make") else tuple(items)


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def _cells_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # which is empty, as a variable's is until it is assigned
            yield name, cell.cell_contents


def _without_padding(array: np.ndarray[Any, Any]) -> Iterator[np.ndarray[Any, Any]]:
    if array.dtype.names is None:
        yield array
    for name in array.dtype.names or ():
        yield from _without_padding(array[name])


Decorate = Callable[[FunctionType, FrozenFunction], Any]


class Revival:
    """`decorate` is given each new function before that has its globals.

    Attributes:
        functions: What `decorate` made of each. One that is called comes before its caller.
    """

    def __init__(self, decorate: Decorate = lambda function, _frozen: function) -> None:
        self.functions: dict[FrozenFunction, Any] = {}
        self._decorate = decorate
        self._begun: dict[FrozenFunction | FrozenModule, Any] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return like(value, [self.of(item) for item in value])
        if not isinstance(value, FrozenFunction | FrozenModule):
            return value
        if value in self._begun:
            return self._begun[value]
        return self._function(value) if isinstance(value, FrozenFunction) else self._module(value)

    def _module(self, frozen: FrozenModule) -> ModuleType:
        module = self._begun[frozen] = ModuleType(frozen.name)
        vars(module).update(self._all_of(frozen.attributes))
        return module

    def _function(self, frozen: FrozenFunction) -> Any:
        cells = {name: CellType() for name in frozen.code.co_freevars}
        namespace: dict[str, Any] = {"__name__": __name__}
        defaults = self.of(frozen.defaults) or None
        function = FunctionType(frozen.code, namespace, None, defaults, tuple(cells.values()))
        function.__kwdefaults__ = self._all_of(frozen.keyword_defaults) or None
        decorated = self._begun[frozen] = self._decorate(function, frozen)
        namespace.update(self._all_of(frozen.globals))
        for name, value in self._all_of(frozen.cells).items():
            cells[name].cell_contents = value
        self.functions[frozen] = decorated
        return decorated

    def _all_of(self, namespace: dict[str, Any]) -> dict[str, Any]:
        return {name: self.of(value) for name, value in namespace.items()}
