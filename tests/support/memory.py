"""What this process holds, as the kernel sees it."""

import ctypes
import re
from pathlib import Path


def shared_mappings():
    """Return the size and the resident bytes of each of hpccoll's mappings, by address."""
    pattern = r"^(\w+)-\w+ .*memfd:hpccoll.*\nSize: +(\d+) kB\n(?:.*\n)*?Rss: +(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    return {int(start, 16): (int(size) * 1024, int(rss) * 1024) for start, size, rss in found}


def resident_bytes():
    """Leaves out freed memory, of which malloc keeps megabytes in one run and none in the next."""
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def is_shared(array):
    mappings = shared_mappings().items()
    return any(0 <= array.ctypes.data - start < size for start, (size, _) in mappings)
