"""Acts before a module runs, and again before whoever imported it can see it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def around_import(name: str, check: Callable[[], None], action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, check, action))


class _Finder:
    """Stays until the module has run: a program may look for a module without importing it."""

    def __init__(self, name: str, check: Callable[[], None], action: Action) -> None:
        self._name = name
        self._check = check
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec, self._check, self._finish)  # type: ignore[assignment]
                return spec
        return None

    def _finish(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action(module)


class _Loader:
    def __init__(self, spec: ModuleSpec, check: Callable[[], None], action: Action) -> None:
        self._check = check
        self._spec = spec
        self._loader: Any = spec.loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._check()
        self._loader.exec_module(module)
        self._action(module)
