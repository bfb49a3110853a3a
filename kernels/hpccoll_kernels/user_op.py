"""An op that a user has defined. Importing this does not import Numba."""

import itertools
import numbers
import zlib
from collections.abc import Callable
from typing import Any, Self

_serial_numbers = itertools.count()


class UserOp(str):
    """Ops are known by name, so this is a name that no other op has, and carries its function.

    Attributes:
        digest: The same in every process that runs the same code.
    """

    function: Callable[[Any, Any], Any]
    digest: int

    def __new__(cls, function: Callable[[Any, Any], Any]) -> Self:
        op = super().__new__(cls, f"user{next(_serial_numbers)}")
        op.function = getattr(function, "py_func", function)  # of one that is already jitted
        op.digest = zlib.crc32(_essence(op.function).encode())
        return op

    def __repr__(self) -> str:
        return f"reduction({getattr(self.function, '__name__', type(self.function).__name__)})"


def _essence(function: Any) -> str:
    code = getattr(function, "__code__", None)
    if code is None:
        return str(getattr(function, "__name__", ""))
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    constants = [each for each in (*code.co_consts, *captured) if isinstance(each, numbers.Number)]
    return repr((code.co_code, code.co_names, constants))
