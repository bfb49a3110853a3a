"""Puts this thread in a floating-point mode other than the default."""

import contextlib
import ctypes
import platform

import pytest

# The word of glibc's `fenv_t` that holds the control register, and each mode's bits in it.
WORD, BITS = {
    "x86_64": (7, {"flush": 0x8040, "up": 0x4000, "down": 0x2000}),
    "aarch64": (0, {"flush": 1 << 24, "up": 1 << 22, "down": 2 << 22}),
}.get(platform.machine(), (0, {}))
ALL_BITS = sum(BITS.values())

every_mode = pytest.mark.parametrize("mode", BITS)
_libm = ctypes.CDLL(None)


def _environment():
    words = (ctypes.c_uint32 * 16)()
    _libm.fegetenv(words)
    return words


@contextlib.contextmanager
def float_mode(mode):
    """Check at the end that the mode is still set. None is the default one."""
    usual, changed, bits = _environment(), _environment(), BITS.get(mode, 0)
    changed[WORD] |= bits
    _libm.fesetenv(changed)
    try:
        yield
        assert _environment()[WORD] & ALL_BITS == bits
    finally:
        _libm.fesetenv(usual)
