"""The process that compiles for `compile_client`, whose connection is its standard input.

It serves many requests, because Numba takes longer to start than to compile most kernels.
"""

import gc
import os
import pkgutil
import select
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

IDLE_SECONDS = 30.0  # after which it gives its memory back
OBJECTS_PER_COLLECTION = 2_000_000  # at the usual rate, collecting takes a third of Numba's time


def serve() -> None:
    # A batch system may signal every process of a job, and the program may handle that and go on.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if os.fork():  # a program that waits for its own children must not find this one
        os._exit(0)
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    client = Connection(sys.stdin.fileno())
    threading.Thread(target=_end_with, args=[client], daemon=True).start()
    try:
        while client.poll(IDLE_SECONDS):
            client.send(_answer(*client.recv()))
    except (EOFError, ConnectionError):
        pass  # the client has gone
    os._exit(0)


def _answer(function: str, arguments: tuple[object, ...]) -> bytes | str:
    try:
        return bytes(pkgutil.resolve_name(function)(*arguments))
    except Exception:  # the client raises it
        return traceback.format_exc()


def _end_with(client: Connection) -> None:
    """End in the middle of a compilation too: a launcher waits for all that hold its stderr."""
    hang_up = select.poll()
    hang_up.register(client, select.POLLHUP)
    hang_up.poll()
    os._exit(0)
