"""Reads what Numba's decorators have been told about a function, without importing Numba."""

import sys
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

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
