"""Makes new functions out of a snapshot, whose globals and closures hold the snapshot's data."""

from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from hpccoll_kernels.user_functions.snapshot import FrozenFunction, FrozenModule, like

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
