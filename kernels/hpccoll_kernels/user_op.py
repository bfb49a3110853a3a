"""An op that a user has defined. Importing this does not import Numba."""

import itertools
import pkgutil
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self

from hpccoll_kernels import notices
from hpccoll_kernels.float_mode import in_default_mode
from hpccoll_kernels.user_functions.snapshot import Revival, Snapshot

_serial_numbers = itertools.count()
_ops: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class UserOp(str):
    """Ops are known by name, so this is a name that no other op has, and carries its function.

    A function with the same code and data as before gives the same op, which needs no compiling.

    Attributes:
        snapshot: The function, and all that it referred to when the op was made.
    """

    snapshot: Snapshot
    _original: Callable[[Any, Any], Any]

    def __new__(cls, function: Callable[[Any, Any], Any]) -> Self:
        function = getattr(function, "py_func", function)  # of one that is already jitted
        snapshot = Snapshot(function)
        op: Self | None = _ops.get(snapshot.key)
        if op is None:
            op = super().__new__(cls, f"user{next(_serial_numbers)}")
            op.snapshot = snapshot
            op._original = function
            _ops[snapshot.key] = op
        return op

    def __repr__(self) -> str:
        return f"reduction({getattr(self._original, '__name__', type(self._original).__name__)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return UserOp, (self._original,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    @cached_property
    def function(self) -> Callable[[Any, Any], Any]:
        """The snapshot, as Python can run it."""
        function: Callable[[Any, Any], Any] = Revival().of(self.snapshot.root)
        return function

    def compile(self, dtype_name: str, build: str, *arguments: object) -> Any:
        """Call `build`, given as "module:name", in this process, where the function's callees are.

        Nothing is cached on disk, since some of those are known only by name.
        """
        subject = f"{self!r} for two {dtype_name} numbers"
        if "numba" in sys.modules and sys.modules["numba"] is None:
            raise ImportError(f"cannot compile {subject}: this program has blocked `import numba`")
        with notices.compiling_in_this_thread():
            return _compile(subject, build, arguments)


@in_default_mode  # or the constants that the compiler works out would depend on it
def _compile(subject: str, build: str, arguments: tuple[object, ...]) -> Any:
    from hpccoll_kernels.user_functions.jitting import jit_enabled  # imports Numba

    try:
        with jit_enabled():
            return pkgutil.resolve_name(build)(*arguments)
    except Exception as error:
        # Numba's own have no common base. Any other may be a signal handler's.
        if type(error).__module__.startswith("numba") or type(error) is NotImplementedError:
            raise TypeError(f"Numba cannot compile {subject}: {error}") from error
        raise
