"""Giving the process a status when its script has already ended."""

import ctypes
import multiprocessing
import os
import sys
import threading


def is_exiting() -> bool:
    """Return whether this is the main thread, and its script has ended."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def is_forked_child() -> bool:
    """Return whether `multiprocessing` will end this process without Python's exit handlers."""
    return bool(multiprocessing.parent_process()) and multiprocessing.get_start_method() != "spawn"


def end_with_status(status: int) -> None:
    """Have the process end with this status, once its exit handlers have run and files are closed.

    Python lets no exit handler set the status, and `os._exit` would skip all of that. So this
    registers C's `exit` as a handler of C's own, which runs when Python has finished.
    """
    if is_forked_child():  # Nothing is left to skip.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)
