"""What "auto" means. Every threshold is a power of two, so one plan serves a whole size class."""

KIB = 1024

# Up to this many ranks, talking to every peer at once beats a logarithmic number of rounds.
SMALL_GROUP_WITH_SHARED_MEMORY = 32
SMALL_GROUP_OVER_MPI = 4
SMALL_GROUP_OF_DEVICES = 8

# In one shot each rank reads size times the message, which pays only while latency dominates.
ONE_SHOT_TRAFFIC_BYTES = 8 * KIB
LATENCY_BOUND_BYTES = 16 * KIB
DEVICE_LATENCY_BOUND_BYTES = 1024 * KIB


def is_small_group(size: int, shared_memory: bool) -> bool:
    return size <= (SMALL_GROUP_WITH_SHARED_MEMORY if shared_memory else SMALL_GROUP_OVER_MPI)


def fastest_all_reduce(nbytes: int, size: int, shared_memory: bool) -> str:
    if is_small_group(size, shared_memory):
        size_as_power_of_two = 1 << (size - 1).bit_length()
        return "one_shot" if nbytes * size_as_power_of_two < ONE_SHOT_TRAFFIC_BYTES else "two_shot"
    return "recursive_doubling" if nbytes < LATENCY_BOUND_BYTES else "rabenseifner"


def fastest_reduce(nbytes: int, size: int, shared_memory: bool) -> str:
    if not is_small_group(size, shared_memory):
        return "tree"
    return "direct" if nbytes < LATENCY_BOUND_BYTES else "scatter_gather"


def fastest_broadcast(nbytes: int, size: int, shared_memory: bool) -> str:
    return "direct" if is_small_group(size, shared_memory) else "tree"


def tree_or_ring(nbytes: int, tree_threshold_bytes: int) -> str:
    return "tree" if nbytes < tree_threshold_bytes else "ring"


def fastest_device_all_reduce(nbytes: int, size: int) -> str:
    """Every round on a GPU costs a synchronisation, so few rounds matter for longer."""
    is_short = nbytes < DEVICE_LATENCY_BOUND_BYTES
    if size > SMALL_GROUP_OF_DEVICES:
        return "recursive_doubling" if is_short else "rabenseifner"
    # Between two ranks, one shot moves no more bytes than two shots do.
    return "one_shot" if is_short or size == 2 else "two_shot"
