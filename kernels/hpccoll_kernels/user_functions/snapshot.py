"""Copies all that a function refers to, and digests it."""

import builtins
import enum
import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from hpccoll_kernels.user_functions.decorations import Jit, overloads_of, undecorate
from hpccoll_kernels.user_functions.references import Path, references_of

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
