"""Moves tokens to the ranks that hold their experts, and results and gradients back."""

from hpccoll.experts.traffic.dispatcher import Dispatcher
from hpccoll.experts.traffic.handle import Handle

__all__ = ["Dispatcher", "Handle"]
