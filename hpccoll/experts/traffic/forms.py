"""The width and dtype of a rank's rows, as it reports them to the other ranks."""

from collections.abc import Sequence
from functools import lru_cache

from hpccoll.arrays.dtypes import FLOATS, DType, named
from hpccoll.errors import MismatchError

NO_ROWS = -1  # in place of a form, from a rank that holds no experts


@lru_cache
def form_of(width: int, dtype: DType) -> int:
    return width * len(FLOATS.names) + FLOATS.names.index(dtype.name)


@lru_cache
def width_and_dtype(form: int) -> tuple[int, DType]:
    width, index = divmod(form, len(FLOATS.names))
    return width, named(FLOATS.names[index])


def common_form(forms: Sequence[int], requirement: str, width_name: str) -> int:
    """Every rank has the same `forms`, so all raise or none does, and the group stays usable."""
    distinct = set(forms) - {NO_ROWS}
    if len(distinct) == 1:
        return distinct.pop()
    findings = []
    for rank in sorted(map(forms.index, distinct)):
        width, dtype = width_and_dtype(forms[rank])
        findings.append(f"rank {rank}'s are {dtype} of {width_name} {width}")
    raise MismatchError(f"{requirement}, but {'; '.join(findings)}")
