"""What the command line sets up for its process: Ctrl-C, and a cache of compiled code."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

from headwater.core.progress import erase_bar
from headwater.core.storage.atomic import abandon_writes


def _watch(reader: socket.socket, writer: socket.socket) -> None:
    """`writer` is passed only to keep it open."""
    while signal.SIGINT not in reader.recv(64):
        pass
    try:
        abandon_writes()
        erase_bar()
    finally:
        os._exit(128 + signal.SIGINT)


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process at once, whatever its threads are doing.

    Python raises KeyboardInterrupt only between the main thread's instructions, so not during a
    compilation or a kernel, and it loses one that lands in a callback. A thread that waits on the
    signal's wake-up socket has neither weakness. Ctrl-C is left alone if it is ignored, as in a
    background job, or has another handler.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, writer), daemon=True).start()
    signal.set_wakeup_fd(writer.fileno())
    signal.signal(signal.SIGINT, lambda *_: None)


def _cache_home() -> Path:
    given = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    if given:
        return Path(given)
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def keep_compiled_code() -> None:
    """Keep the code that JAX compiles, so that a second run of a command compiles nothing.

    Call this before JAX is imported. A user's own setting stands, and an empty one stops it.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        folder = _cache_home() / "headwater" / "jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is in it gets run
    except (OSError, RuntimeError):  # a read-only or unknown home
        return
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
