"""Has our own kernels compiled in another process, `compile_server`.

Numba's settings and import are the program's to choose, and hold for a whole process. In a process
of its own, the compiler makes the same code whatever the program has chosen.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hpccoll_kernels import notices

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

ATTEMPTS = 2  # a server may end for lack of work just as it is given some
_HERE = Path(__file__).parent
# As it is now, when it leads to this package. The program may yet change it, or its own folder.
_IMPORT_PATH = [os.path.abspath(entry) for entry in sys.path]
_IGNORED_VARIABLES = ("NUMBA_", "PYTHONINSPECT", "PYTHONOPTIMIZE", "PYTHONPATH", "PYTHONWARNINGS")
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from hpccoll_kernels.compile_server import serve; serve()"
)

# A server is taken out while it works, so that threads and signal handlers never share one.
_idle_servers: dict[int, "Connection"] = {}  # by process, since a forked child needs its own


class CompileError(RuntimeError):
    """One of our kernels could not be compiled."""


def run(function: str, *arguments: object) -> bytes:
    """Return the result of `function`, which is given as "module:name"."""
    with notices.compiling():
        for _ in range(ATTEMPTS):
            try:
                answer = _ask(function, arguments)
            except OSError as error:
                if error.errno is None:  # a signal handler's
                    raise
                raise CompileError(f"cannot start a process to compile in: {error}") from error
            if isinstance(answer, bytes):
                return answer
            if answer is not None:
                raise CompileError(f"Numba could not compile a kernel of hpccoll's:\n{answer}")
    raise CompileError(
        f"the process that compiles hpccoll's kernels, a child running {sys.executable}, ended "
        "without an answer. It may have run out of memory"
    )


def _ask(function: str, arguments: tuple[object, ...]) -> bytes | str | None:
    """Return the result, or a traceback, or None if the server has ended."""
    server = _idle_servers.pop(os.getpid(), None) or _start_server()
    try:
        if server.poll():  # it has hung up, and writing would raise SIGPIPE
            server.close()
            server = _start_server()
        server.send((function, arguments))
        if not server.poll(notices.SLOW_SECONDS):
            notices.say_compilation_is_slow()
        answer: bytes | str = server.recv()
    except BaseException as error:
        server.close()  # which ends it
        if _is_hang_up(error):
            return None
        raise
    _idle_servers[os.getpid()] = server
    return answer


def _is_hang_up(error: BaseException) -> bool:
    is_reset = isinstance(error, ConnectionError) and error.errno is not None
    return is_reset or (type(error) is EOFError and not error.args)


def _start_server() -> "Connection":
    import subprocess
    from multiprocessing.connection import Pipe

    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLES)
    }
    ours, theirs = Pipe()
    with theirs:
        subprocess.run(
            [sys.executable, "-P", "-Wignore", "-c", _START, *_IMPORT_PATH],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            cwd=_HERE,  # Numba reads .numba_config.yaml from the current folder
            env=environment,
            start_new_session=True,
        )
    return ours
