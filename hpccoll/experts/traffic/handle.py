"""What a dispatch leaves for the calls that follow it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import DType
from hpccoll.experts.traffic.memory import Memory
from hpccoll_kernels.routing import Arrivals, Departures


class Route(NamedTuple):
    """Where one dispatch took every row. It holds no row itself."""

    dispatcher: object
    number: int  # among that dispatcher's routes
    memory: Memory
    token_count: int
    width: int
    dtype: DType
    departures: Departures
    arrivals: Arrivals


class Handle:
    """Ties `combine` to a `dispatch`. It may be used any number of times."""

    def __init__(self, route: Route, weights: Any, link: Any) -> None:
        self._route = route
        self._weights = weights
        self._link = link  # an empty tensor, through which autograd gets from combine to dispatch

    @property
    def tokens_per_expert(self) -> NDArray[np.int64]:
        """How many of this rank's choices each expert took."""
        departures = self._route.departures
        return np.bincount(departures.choices["expert"], minlength=len(departures.demand))

    @property
    def tokens_dropped(self) -> int:
        """How many of this rank's choices found their expert full."""
        departures = self._route.departures
        return int(departures.demand.sum()) - len(departures.choices)
